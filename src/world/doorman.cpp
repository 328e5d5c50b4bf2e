#include "world/doorman.hpp"

#include <algorithm>
#include <utility>

#include "base/detachable_thread.hpp"
#include "base/log.hpp"

namespace weightcast::world {
namespace {

using control::MemberId;
using control::PostOffice;

constexpr std::chrono::milliseconds kLongestNap{20};

/// Whether this member still leads, by a look no older than `since`. Nothing until there is one.
std::optional<bool> still_leads(PostOffice& office, Clock::time_point since) {
  const control::Notice notice = office.read_notice(since);
  if (notice.seen != Clock::time_point::min() && notice.owner != office.id()) {
    return false;
  }
  return notice.seen >= since ? std::optional(true) : std::nullopt;
}

}  // namespace

Doorman::Doorman(std::shared_ptr<PostOffice> office, std::shared_ptr<control::AddressBook> book,
                 const Roster& founders, WaitingRoom room)
    : office_(std::move(office)),
      book_(std::move(book)),
      self_(founders.front()),
      room_(std::move(room)),
      next_rank_(static_cast<int>(founders.size())) {
  for (Guest& guest : room_.guests()) {
    welcome(guest);
  }
  const std::stop_source stop;
  const auto thread = std::make_shared<DetachableThread>([this, token = stop.get_token()] {
    try {
      work(token);
    } catch (const std::exception& error) {
      log::debug(error.what());  // the office has ended, and its channels say why
    }
  });
  closing_.emplace([stop = stop, thread, office = office_.get()]() mutable {
    stop.request_stop();
    thread->finish_by(Clock::time_point::max());  // it makes no call that waits
    office->blank_notice();
  });
}

void Doorman::open(Brief brief) {
  const std::scoped_lock lock(mutex_);
  for (const Guest& guest : std::vector(room_.guests())) {
    if (guest.channel && guest.channel != brief.channel) {
      evict(guest.applicant.id,
            "the trainer has made another Broadcaster since this engine came; make a new World");
    }
  }
  brief_ = std::move(brief);
}

void Doorman::close() {
  const std::scoped_lock lock(mutex_);
  brief_.reset();
}

std::vector<std::vector<Door::Newcomer>> Doorman::take_engines() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(taken_, [&](const auto& entry) { return !book_->member_at(entry.first); });
  std::vector<std::vector<Door::Newcomer>> engines;
  for (std::vector<Guest>& guests : room_.take_introduced()) {
    std::vector<Door::Newcomer>& engine = engines.emplace_back();
    for (Guest& guest : guests) {
      book_->add(guest.rank, guest.applicant.id);
      taken_.emplace(guest.rank, guest.applicant);
      engine.push_back({guest.rank, std::move(guest.introduction).value_or(Bytes())});
    }
  }
  return engines;
}

std::optional<Applicant> Doorman::applicant_at(int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = taken_.find(rank);
  return found == taken_.end() ? std::nullopt : std::optional(found->second);
}

void Doorman::work(const std::stop_token& stop) {
  std::vector<Letter> letters;
  Clock::time_point last_letter;
  for (Backoff backoff(kLongestNap); !stop.stop_requested(); backoff.pause()) {
    const std::vector<MemberId> departed = office_->departed();  // first: their mail is all here
    while (std::optional<Letter> letter = next_letter(*office_)) {
      letters.push_back(std::move(*letter));
      last_letter = Clock::now();
      backoff.reset();
    }
    // This process may have been frozen and replaced, so it answers only after a new look.
    const std::optional<bool> leads = still_leads(
        *office_, letters.empty() ? Clock::now() - control::kNoticeInterval : last_letter);
    if (leads == false) {
      office_->abandon(
          "another trainer has taken over this World's name and its engines; end this one");
      return;
    }
    if (leads || letters.empty()) {
      const std::scoped_lock lock(mutex_);
      for (const Letter& letter : std::exchange(letters, {})) {
        hear(letter);
      }
      std::ranges::for_each(departed, [&](MemberId member) { see_off(member); });
      brief_those_who_ask();
    }
  }
}

void Doorman::hear(const Letter& letter) {
  Guest* const guest = room_.find(letter.from);
  if (!guest) {
    const auto* application = std::get_if<Application>(&letter.message);
    if (application != nullptr && !book_->rank_of(letter.from)) {
      consider(letter.from, *application);
    }
  } else if (std::holds_alternative<Enquiry>(letter.message)) {
    guest->wants_briefing = true;
  } else if (const auto* introduction = std::get_if<Introduction>(&letter.message)) {
    guest->introduction = introduction->bytes;
    send(*office_, letter.from, Receipt{});
  }
}

void Doorman::consider(MemberId from, const Application& application) {
  const std::variant<Applicant, std::string> vetted = vet(application, from, build_id());
  const auto* applicant = std::get_if<Applicant>(&vetted);
  if (!applicant) {
    evict(from, std::get<std::string>(vetted));
    return;
  }
  if (!applicant->seat.engine) {
    send(*office_, from, NoVacancy{});
    return;
  }
  for (WaitingRoom::Eviction& eviction : room_.enter(*applicant)) {
    evict(eviction.id, std::move(eviction.reason));
  }
  if (Guest* const guest = room_.find(from)) {
    welcome(*guest);
  }
}

void Doorman::welcome(Guest& guest) {
  const MemberId member = guest.applicant.id;
  guest.rank = next_rank_++;
  book_->expect(member);
  office_->lead(member);
  send(*office_, member, Welcome{.roster = {self_}, .is_elastic = true, .late_rank = guest.rank});
}

void Doorman::evict(MemberId member, std::string reason) {
  room_.leave(member);
  book_->remove(member);
  turn_away(*office_, member, std::move(reason));
}

void Doorman::brief_those_who_ask() {
  for (Guest& guest : room_.guests()) {
    if (brief_ && std::exchange(guest.wants_briefing, false)) {
      guest.channel = brief_->channel;
      send(*office_, guest.applicant.id, *brief_);
    }
  }
}

/// One that has a rank in the book is the channel's to mourn.
void Doorman::see_off(MemberId member) {
  if (!book_->rank_of(member)) {
    room_.leave(member);
    book_->remove(member);
    office_->forget(member);
  }
}

}  // namespace weightcast::world
