#include "world/lobby.hpp"

#include <algorithm>
#include <set>
#include <variant>

#include "base/lookout.hpp"
#include "base/text.hpp"

namespace weightcast::world {
namespace {

using control::Mail;
using control::MemberId;
using control::PostOffice;

/// For an answer to arrive, and for those who start together to hear of one conflict together.
constexpr Seconds kGrace{1};

// Ranks of different releases exchange these to find that out, so only a Roster may change.

struct Application {
  std::uint32_t protocol = 0;
  Bytes applicant;
};
/// An applicant's time has run out, and it asks who is absent.
struct Impatience {
  double waited = 0;
};
/// From a member to itself, through the store, so that it comes after any answer that is there. A
/// new notice may be the next World's.
struct Reminder {
  MemberId apply_to = 0;
};
struct Refusal {
  enum class Kind : std::uint8_t { conflict, absence, interruption };

  Kind kind = Kind::conflict;
  std::string message;

  [[noreturn]] void raise() const {
    if (kind == Kind::conflict) {
      throw PlanError(message);
    }
    if (kind == Kind::absence) {
      throw LostRankError(-1, message);
    }
    throw HookError(0, message);
  }
};
using Message = std::variant<Application, Impatience, Reminder, Refusal, Roster>;

constexpr Refusal::Kind last_enumerator(Refusal::Kind /*unused*/) {
  return Refusal::Kind::interruption;
}
auto fields(Is<Application> auto& it) { return std::tie(it.protocol, it.applicant); }
auto fields(Is<Impatience> auto& it) { return std::tie(it.waited); }
auto fields(Is<Reminder> auto& it) { return std::tie(it.apply_to); }
auto fields(Is<Refusal> auto& it) { return std::tie(it.kind, it.message); }

void send(PostOffice& office, MemberId to, const Message& message) {
  office.send(to, kLobbyChannel, encode(message));
}

/// Trainer rank 0's side.
class Host {
 public:
  Host(PostOffice& office, const Joining& joining, Clock::time_point deadline)
      : office_(office), joining_(joining), deadline_(deadline), applicants_{joining.self} {}

  /// Returns nothing if another trainer rank 0 has put up its notice since.
  std::optional<Roster> run() {
    office_.put_up_notice();
    Lookout lookout(joining_.on_wait);
    for (Backoff backoff(Lookout::kInterval);; backoff.pause()) {
      if (office_.read_notice().value_or(office_.id()) != office_.id()) {
        return std::nullopt;
      }
      while (const std::optional<Mail> mail = office_.receive(kLobbyChannel)) {
        hear(mail->from, decode<Message>(mail->bytes));
        backoff.reset();
      }
      std::erase_if(applicants_, [&](const Applicant& it) { return office_.has_left(it.id); });

      Seating seating = arrange(applicants_);
      if (!conflict_) {
        conflict_ = std::move(seating.conflict);
      }
      if (!conflict_ && seating.absent.empty()) {
        answer(seating.roster);
        return std::move(seating.roster);
      }
      if (const std::optional<Refusal> refusal = find_refusal(seating.absent)) {
        answer(*refusal);
        refusal->raise();
      }
      look(lookout);
    }
  }

 private:
  void hear(MemberId from, const Message& message) {
    if (const auto* impatience = std::get_if<Impatience>(&message)) {
      shortest_timeout_ = impatience->waited;
      deadline_ = Clock::now();
    } else if (const auto* application = std::get_if<Application>(&message)) {
      office_.lead(from);
      callers_.insert(from);
      last_arrival_ = Clock::now();
      if (application->protocol != joining_.protocol) {
        conflict_ =
            text("trainer rank 0 joins by protocol ", joining_.protocol, " and another rank by ",
                 application->protocol, "; install one release of weightcast everywhere");
        return;
      }
      auto applicant = decode<Applicant>(application->applicant);
      if (std::optional<std::string> flaw = applicant.seat.flaw()) {
        conflict_ = std::move(flaw);
      } else {
        applicants_.push_back(std::move(applicant));
      }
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

  void look(Lookout& lookout) {
    try {
      lookout.look();
    } catch (const std::exception& error) {
      answer(Refusal{Refusal::Kind::interruption,
                     text("trainer rank 0 gave up waiting for the others: ", error.what())});
      throw;
    }
  }

  /// Waits for the store, so that the next World's notice cannot overtake the answers.
  void answer(const Message& message) {
    for (const MemberId caller : callers_) {
      send(office_, caller, message);
    }
    office_.take_down_notice();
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
  Clock::time_point last_arrival_ = Clock::now();
  std::optional<std::string> conflict_;
};

/// Everyone else's side. A notice may be a dead leader's, so it applies again at each new one.
Roster apply(PostOffice& office, const Joining& joining, Clock::time_point deadline) {
  std::optional<MemberId> leader;
  bool has_asked = false;
  Lookout lookout(joining.on_wait);
  for (Backoff backoff(Lookout::kInterval);; backoff.pause()) {
    while (const std::optional<Mail> mail = office.receive(kLobbyChannel)) {
      auto message = decode<Message>(mail->bytes);
      if (auto* roster = std::get_if<Roster>(&message)) {
        return std::move(*roster);
      }
      if (const auto* refusal = std::get_if<Refusal>(&message)) {
        refusal->raise();
      }
      if (const auto* reminder = std::get_if<Reminder>(&message)) {
        office.follow(reminder->apply_to);
        send(office, reminder->apply_to, Application{joining.protocol, encode(joining.self)});
      }
    }
    if (const std::optional<MemberId> notice = office.read_notice(); notice && notice != leader) {
      leader = notice;
      send(office, office.id(), Reminder{*leader});
      backoff.reset();
    }

    if (Clock::now() >= deadline) {
      if (!leader || has_asked) {
        throw LostRankError(
            0, text("trainer rank 0 did not answer ", joining.self.seat.name(), " within ",
                    joining.timeout.count(),
                    " s; check that it has started with this store and name, that the store is "
                    "running, and that no other process has taken this seat"));
      }
      send(office, *leader, Impatience{joining.timeout.count()});
      has_asked = true;
      deadline = deadline_in(kGrace);
    }
    lookout.look();
  }
}

}  // namespace

Roster join(PostOffice& office, const Joining& joining) {
  const Clock::time_point deadline = deadline_in(joining.timeout);
  std::optional<Roster> roster;
  if (joining.self.seat.leads()) {
    roster = Host(office, joining, deadline).run();
  }
  // A leader that was replaced applies to the new one, which so learns that there are two.
  if (!roster) {
    roster = apply(office, joining, deadline);
  }
  office.retire(kLobbyChannel);
  return std::move(*roster);
}

}  // namespace weightcast::world
