#include "world/lobby.hpp"

#include <algorithm>
#include <set>
#include <variant>

#include "base/interrupt_check.hpp"
#include "base/text.hpp"

namespace weightcast::world {
namespace {

using control::MemberId;
using control::PostOffice;

/// Trainer rank 0's side.
class Host {
 public:
  Host(PostOffice& office, const Joining& joining, Clock::time_point deadline)
      : office_(office), joining_(joining), deadline_(deadline), applicants_{joining.self} {}

  /// Returns nothing if another trainer rank 0 has put up its notice since.
  std::optional<Admission> run() {
    office_.put_up_notice();
    if (joining_.is_elastic) {
      office_.sweep(control::kWireFolder);  // of a trainer that died
    }
    InterruptCheck interrupts(joining_.on_wait);
    for (Backoff backoff(InterruptCheck::kInterval);; backoff.pause()) {
      if (office_.read_notice().owner.value_or(office_.id()) != office_.id()) {
        return std::nullopt;
      }
      while (const std::optional<Letter> letter = next_letter(office_)) {
        hear(*letter);
        backoff.reset();
      }
      for (const MemberId member : office_.departed()) {
        std::erase_if(applicants_, [&](const Applicant& it) { return it.id == member; });
        room_.leave(member);
      }

      std::vector<Applicant> candidates = room_.pick(joining_.self.seat.engines);
      candidates.insert(candidates.end(), applicants_.begin(), applicants_.end());
      Seating seating = arrange(std::move(candidates));
      if (!conflict_) {
        conflict_ = std::move(seating.conflict);
      }
      if (!conflict_ && seating.absent.empty()) {
        return admit(std::move(seating.roster));
      }
      if (const std::optional<Refusal> refusal = find_refusal(seating.absent)) {
        refuse(*refusal);
        refusal->raise();
      }
      look(interrupts);
    }
  }

 private:
  void hear(const Letter& letter) {
    if (const auto* impatience = std::get_if<Impatience>(&letter.message)) {
      shortest_timeout_ = impatience->waited;
      deadline_ = Clock::now();
    } else if (const auto* application = std::get_if<Application>(&letter.message)) {
      office_.lead(letter.from);
      callers_.insert(letter.from);
      last_arrival_ = Clock::now();
      const auto vetted = vet(*application, letter.from, joining_.build);
      if (const auto* applicant = std::get_if<Applicant>(&vetted)) {
        consider(*applicant);
      } else {
        conflict_ = std::get<std::string>(vetted);
      }
    }
  }

  void consider(const Applicant& applicant) {
    if (!joining_.is_elastic || !applicant.seat.engine) {
      applicants_.push_back(applicant);
      return;
    }
    for (WaitingRoom::Eviction& eviction : room_.enter(applicant)) {
      callers_.erase(eviction.id);
      turn_away(office_, eviction.id, std::move(eviction.reason));
    }
  }

  [[nodiscard]] std::optional<Refusal> find_refusal(const std::vector<std::string>& absent) const {
    const bool is_late = Clock::now() >= deadline_;
    if (conflict_ && (is_late || Clock::now() - last_arrival_ >= kGrace)) {
      return Refusal{Refusal::Kind::conflict, *conflict_};
    }
    if (is_late) {
      return Refusal{
          Refusal::Kind::absence,
          text(abridged(absent), " did not join within ", shortest_timeout_,
               " s; check that each has started with this store and name, or raise join_timeout")};
    }
    return std::nullopt;
  }

  void look(InterruptCheck& interrupts) {
    try {
      interrupts.look();
    } catch (const std::exception& error) {
      refuse(Refusal{Refusal::Kind::interruption,
                     text("trainer rank 0 gave up waiting for the others: ", error.what())});
      throw;
    }
  }

  Admission admit(Roster roster) {
    Welcome welcome{std::move(roster), joining_.is_elastic};
    for (const Applicant& founder : welcome.roster) {
      room_.leave(founder.id);
      if (founder.id != office_.id()) {
        send(office_, founder.id, welcome);
      }
    }
    if (!joining_.is_elastic) {
      withdraw();
    }
    return {std::move(welcome), std::move(room_)};
  }

  void refuse(const Refusal& refusal) {
    for (const MemberId caller : callers_) {
      send(office_, caller, refusal);
    }
    withdraw();
  }

  /// Waits for the store, so that the next World's notice cannot overtake the answers.
  void withdraw() {
    joining_.is_elastic ? office_.blank_notice() : office_.take_down_notice();
    const Clock::time_point limit = deadline_in(kGrace);
    for (const Backoff backoff; !office_.flushed() && Clock::now() < limit;) {
      backoff.pause();
    }
  }

  PostOffice& office_;
  const Joining& joining_;
  Clock::time_point deadline_;
  double shortest_timeout_ = joining_.timeout.count();
  std::set<MemberId> callers_;
  std::vector<Applicant> applicants_;
  WaitingRoom room_;  ///< has the engines, if the World is elastic
  Clock::time_point last_arrival_ = Clock::now();
  std::optional<std::string> conflict_;
};

/// Everyone else's side. A notice may be a dead leader's, so it applies again at each new one.
class Caller {
 public:
  Caller(PostOffice& office, const Joining& joining) : office_(office), joining_(joining) {}

  Welcome run(Clock::time_point deadline) {
    std::optional<MemberId> noticed;
    bool has_asked = false;
    InterruptCheck interrupts(joining_.on_wait);
    for (Backoff backoff(InterruptCheck::kInterval);; backoff.pause()) {
      if (std::optional<Welcome> welcome = read_mail()) {
        return std::move(*welcome);
      }
      if (const auto owner = office_.read_notice().owner; owner && owner != noticed) {
        noticed = owner;
        send(office_, office_.id(), Reminder{*owner});
        backoff.reset();
      }

      if (Clock::now() >= deadline) {
        if (!noticed || has_asked || has_no_vacancy_) {
          give_up();
        }
        send(office_, *noticed, Impatience{joining_.timeout.count()});
        has_asked = true;
        deadline = deadline_in(kGrace);
      }
      interrupts.look();
    }
  }

 private:
  std::optional<Welcome> read_mail() {
    while (std::optional<Letter> letter = next_letter(office_)) {
      if (const auto* reminder = std::get_if<Reminder>(&letter->message)) {
        leader_ = reminder->apply_to;
        has_no_vacancy_ = false;
        office_.follow(*leader_);
        send(office_, *leader_, Application{joining_.build, encode(joining_.self)});
      } else if (letter->from == leader_) {  // and not one that was replaced before it answered
        if (auto* welcome = std::get_if<Welcome>(&letter->message)) {
          return std::move(*welcome);
        }
        if (const auto* refusal = std::get_if<Refusal>(&letter->message)) {
          refusal->raise();
        }
        has_no_vacancy_ = std::holds_alternative<NoVacancy>(letter->message);
      }
    }
    return std::nullopt;
  }

  [[noreturn]] void give_up() const {
    const Seat& seat = joining_.self.seat;
    if (has_no_vacancy_) {
      throw PlanError(text(seat.name(), " came to a World whose trainer was already complete, and ",
                           "no new trainer rank 0 started within ", joining_.timeout.count(),
                           " s; only engines join late, so restart all of the trainer's ranks"));
    }
    throw LostRankError(
        0, text("trainer rank 0 did not answer ", seat.name(), " within ", joining_.timeout.count(),
                " s; check that it has started with this store and name, that the store is "
                "running, and that no other process has taken this seat",
                seat.engine ? ". To join a World that has already formed, its trainer must have "
                              "set `elastic`"
                            : ""));
  }

  PostOffice& office_;
  const Joining& joining_;
  std::optional<MemberId> leader_;
  bool has_no_vacancy_ = false;
};

}  // namespace

Admission join(PostOffice& office, const Joining& joining) {
  const Clock::time_point deadline = deadline_in(joining.timeout);
  if (joining.self.seat.leads()) {
    if (std::optional<Admission> admission = Host(office, joining, deadline).run()) {
      return std::move(*admission);
    }
    if (joining.is_elastic) {
      const std::string why =
          "another trainer rank 0 has taken over this World's name; unless that was a restart, "
          "give "
          "each job its own";
      office.abandon(why);
      throw PlanError(why);
    }
  }
  // A leader that was replaced applies to the new one, which so learns that there are two.
  return {Caller(office, joining).run(deadline)};
}

}  // namespace weightcast::world
