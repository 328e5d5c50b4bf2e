#include "world/attendance.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "control/store_channel.hpp"

namespace weightcast::world {

using control::MemberId;
using control::PostOffice;

Attendance::Attendance(control::Clients clients, std::string name, Joining joining)
    : clients_(std::move(clients)),
      name_(std::move(name)),
      self_(joining.self),
      office_(std::make_shared<PostOffice>(clients_, name_)) {
  joining.self.id = office_->id();
  Admission admission = join(*office_, joining);
  is_elastic_ = admission.welcome.is_elastic;
  take_seat(std::move(admission.welcome));
  if (!is_elastic_) {
    office_->retire(kLobbyChannel);
  } else if (rank_ == 0) {
    doorman_ = std::make_unique<Doorman>(office_, book_, roster_, std::move(admission.others));
  } else {
    office_->outlive_leader();
  }
}

void Attendance::take_seat(Welcome welcome) {
  std::vector<MemberId> members;
  std::ranges::transform(welcome.roster, std::back_inserter(members), &Applicant::id);
  const auto place = static_cast<int>(std::ranges::find(members, office_->id()) - members.begin());
  const int rank = welcome.late_rank.value_or(place);
  if (members.empty() || rank < 0 ||
      (rank < std::ssize(members)) == welcome.late_rank.has_value()) {
    throw Failure("the roster leaves this rank out; check who uses the store");
  }
  leader_ = members.front();
  book_ = std::make_shared<control::AddressBook>(members);
  book_->add(rank, office_->id());
  roster_ = std::move(welcome.roster);
  came_late_ = welcome.late_rank.has_value();
  last_channel_ = kLobbyChannel;
  size_ = std::max(rank + 1, static_cast<int>(members.size()));
  rank_ = rank;
}

Roster Attendance::known_among(const std::vector<int>& ranks) const {
  Roster known;
  for (const int rank : ranks) {
    if (rank < std::ssize(roster_)) {
      known.push_back(roster_.at(rank));
    } else if (auto late = doorman_ ? doorman_->applicant_at(rank) : std::nullopt) {
      known.push_back(std::move(*late));
    }
  }
  return known;
}

std::unique_ptr<control::Channel> Attendance::open_channel() {
  if (!book_) {
    throw LostRankError(0, "trainer rank 0 has left; make a new World");
  }
  if (rank_ == 0) {  // an earlier channel may have written some off
    for (std::size_t rank = 1; rank < roster_.size(); ++rank) {
      office_->lead(roster_[rank].id);
    }
  }
  return control::store_channel(office_, ++last_channel_, book_);
}

Doorman& Attendance::doorman() const {
  if (!doorman_) {
    throw UsageError("only trainer rank 0 lets engines in");
  }
  return *doorman_;
}

void Attendance::open(Bytes briefing) { doorman().open({std::move(briefing), last_channel_}); }
void Attendance::close() { doorman().close(); }
std::vector<std::vector<Door::Newcomer>> Attendance::take_engines() {
  return doorman().take_engines();
}

Door::Briefing Attendance::await_briefing(Seconds patience, InterruptCheck interrupts) {
  if (!book_ || last_channel_ != kLobbyChannel) {
    throw UsageError("a World that joined late serves one Broadcaster; make a new World");
  }
  auto brief = ask<Brief>(Enquiry{}, patience, interrupts);
  last_channel_ = brief.channel;
  return {std::move(brief.bytes), control::store_channel(office_, brief.channel, book_)};
}

void Attendance::introduce(Bytes introduction, Seconds patience, InterruptCheck interrupts) {
  ask<Receipt>(Introduction{std::move(introduction)}, patience, interrupts);
}

std::optional<LobbyMessage> Attendance::hear_leader() {
  while (std::optional<Letter> letter = next_letter(*office_)) {
    if (letter->from == leader_) {
      if (const auto* refusal = std::get_if<Refusal>(&letter->message)) {
        refusal->raise();
      }
      return std::move(letter->message);
    }
  }
  return std::nullopt;
}

template <typename Answer>
Answer Attendance::ask(const LobbyMessage& question, Seconds patience,
                       InterruptCheck& interrupts) try {
  const Clock::time_point deadline = deadline_in(patience);
  send(*office_, leader_, question);
  for (const Backoff backoff(InterruptCheck::kInterval);; backoff.pause()) {
    const bool has_left = office_->has_left(leader_);  // first, so that all its mail is here
    while (std::optional<LobbyMessage> message = hear_leader()) {
      if (auto* answer = std::get_if<Answer>(&*message)) {
        return std::move(*answer);
      }
    }
    if (has_left) {
      throw LostRankError(0, text("trainer rank 0 left before it had let ", self_.seat.name(),
                                  " in; make a new World to join the next trainer"));
    }
    if (Clock::now() >= deadline) {
      throw LostRankError(
          0,
          text("trainer rank 0 did not let ", self_.seat.name(), " in within ", patience.count(),
               " s; check that it is alive and has made its Broadcaster, or raise join_timeout"));
    }
    interrupts.look();
  }
} catch (const Failure& failure) {
  throw TransportError(-1, text(self_.seat.name(), " could not join: ", failure.what()));
}

bool Attendance::rejoin(const std::stop_token& stop, const std::function<void()>& on_wait) try {
  const Clock::time_point began = Clock::now();
  InterruptCheck interrupts(on_wait);
  for (const Backoff backoff(InterruptCheck::kInterval);; backoff.pause()) {
    const control::Notice notice =
        office_->read_notice(std::max(began, Clock::now() - control::kNoticeInterval));
    if (approach(notice)) {
      return true;
    }
    // An application stands when this returns, and the next call takes up the answer.
    const bool has_looked = notice.seen >= began && notice.owner.value_or(leader_) == leader_;
    if (stop.stop_requested() && (has_looked || Clock::now() - began >= kGrace) &&
        Clock::now() - applied_at_ >= kGrace) {
      return false;
    }
    interrupts.look();
  }
} catch (const Failure& failure) {
  if (had_goodbye_) {
    return false;  // the store was the trainer's
  }
  throw TransportError(
      -1, text(self_.seat.name(), " cannot wait for another trainer: ", failure.what()));
}

bool Attendance::approach(const control::Notice& notice) {
  const bool has_left = is_following_ && office_->has_left(leader_);
  while (std::optional<LobbyMessage> message = hear_leader()) {
    if (auto* welcome = std::get_if<Welcome>(&*message)) {
      take_seat(std::move(*welcome));
      return true;
    }
  }
  if (has_left) {
    had_goodbye_ = !office_->is_abandoned();
    is_following_ = false;
    book_.reset();
    office_.reset();  // first, so that its clients are free
    office_ = std::make_shared<PostOffice>(clients_, name_);
  } else if (!is_following_ && notice.owner && notice.owner != leader_) {
    leader_ = *notice.owner;
    is_following_ = true;
    had_goodbye_ = false;
    applied_at_ = Clock::now();
    office_->outlive_leader();
    office_->follow(leader_);
    Applicant self = self_;
    self.is_returning = true;
    send(*office_, leader_, Application{build_id(), encode(self)});
  }
  return false;
}

}  // namespace weightcast::world
