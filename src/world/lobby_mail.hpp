// What trainer rank 0 and those who want to join it say to one another.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "base/build_id.hpp"
#include "base/codec.hpp"
#include "control/post_office.hpp"
#include "weightcast/error.hpp"
#include "weightcast/options.hpp"
#include "world/door.hpp"
#include "world/seating.hpp"

namespace weightcast::world {

/// The office's other channels are free for the World.
inline constexpr std::uint32_t kLobbyChannel = 0;
/// For an answer to arrive, and for those who start together to hear of one conflict together.
inline constexpr Seconds kGrace{1};

// Ranks of different builds exchange the first four to find that out, so they must not change.

struct Application {
  BuildId build = 0;
  Bytes applicant;
};
/// An applicant's time has run out, and it asks who is absent.
struct Impatience {
  double waited = 0;
};
/// From a member to itself, through the store, so that it comes after any answer that is there. A
/// new notice may be the next World's.
struct Reminder {
  control::MemberId apply_to = 0;
};
struct Refusal {
  enum class Kind : std::uint8_t { conflict, absence, interruption, eviction };

  Kind kind = Kind::conflict;
  std::string message;

  [[noreturn]] void raise() const {
    if (kind == Kind::conflict) {
      throw PlanError(message);
    }
    if (kind == Kind::eviction) {
      throw TurnedAway(message);
    }
    if (kind == Kind::absence) {
      throw LostRankError(-1, message);
    }
    throw HookError(0, message);
  }
};

struct Welcome {
  Roster roster;  ///< the founders, of whom a late rank learns only the first
  bool is_elastic = false;
  std::optional<int> late_rank = std::nullopt;
};
/// To a late trainer rank, whose own rank 0 may yet come.
struct NoVacancy {};
/// A late rank asks for the briefing.
struct Enquiry {};
struct Brief {
  Bytes bytes;
  std::uint32_t channel = 0;
};
struct Introduction {
  Bytes bytes;
};
struct Receipt {};

using LobbyMessage = std::variant<Application, Impatience, Reminder, Refusal, Welcome, NoVacancy,
                                  Enquiry, Brief, Introduction, Receipt>;

constexpr Refusal::Kind last_enumerator(Refusal::Kind /*unused*/) {
  return Refusal::Kind::eviction;
}
auto fields(Is<Application> auto& it) { return std::tie(it.build, it.applicant); }
auto fields(Is<Impatience> auto& it) { return std::tie(it.waited); }
auto fields(Is<Reminder> auto& it) { return std::tie(it.apply_to); }
auto fields(Is<Refusal> auto& it) { return std::tie(it.kind, it.message); }
auto fields(Is<Welcome> auto& it) { return std::tie(it.roster, it.is_elastic, it.late_rank); }
auto fields(Is<NoVacancy> auto& /*it*/) { return std::tie(); }
auto fields(Is<Enquiry> auto& /*it*/) { return std::tie(); }
auto fields(Is<Brief> auto& it) { return std::tie(it.bytes, it.channel); }
auto fields(Is<Introduction> auto& it) { return std::tie(it.bytes); }
auto fields(Is<Receipt> auto& /*it*/) { return std::tie(); }

struct Letter {
  control::MemberId from;
  LobbyMessage message;
};

void send(control::PostOffice& office, control::MemberId to, const LobbyMessage& message);
/// Passes over what is malformed, with a warning.
[[nodiscard]] std::optional<Letter> next_letter(control::PostOffice& office);
/// Refuses a member, and has no more to do with it.
void turn_away(control::PostOffice& office, control::MemberId member, std::string reason);

/// Who applies, or else why it cannot be seated.
[[nodiscard]] std::variant<Applicant, std::string> vet(const Application& application,
                                                       control::MemberId from, BuildId build);

}  // namespace weightcast::world
