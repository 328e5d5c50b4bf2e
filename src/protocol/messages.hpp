// What ranks say to one another during an update.
//
// One trainer rank is also the coordinator. It orders each phase in turn, and orders the next once
// every rank has answered yes. The answers to `transfer` are the vote, and the order to `resume`
// is the commit. A check goes from `prepare` to `compare`. An errand is a `prepare` among the
// trainer's ranks alone. Each attempt ends with one outcome.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "base/codec.hpp"
#include "protocol/fault.hpp"
#include "weightcast/options.hpp"

namespace weightcast::protocol {

/// Raise it with any change to a message, a manifest, or the plan that they lead to.
inline constexpr std::uint32_t kVersion = 1;

using Time = std::chrono::steady_clock::time_point;

/// Counts a trainer rank's requests, from 1, so that all mean the same one.
using Attempt = std::uint64_t;

enum class Phase : std::uint8_t {
  compare,   ///< the coordinator's rank compares digests; it touches nothing, so it sorts first
  prepare,   ///< plan, and wait for the source; engines are still generating
  hold,      ///< admit no new step, and count the steps so far
  pause,     ///< run on to the engine's highest count, and drain
  transfer,  ///< restore, copy, post-process, and drop caches
  resume,
};

[[nodiscard]] constexpr Phase after(Phase phase) {
  return phase == Phase::resume ? phase : static_cast<Phase>(static_cast<int>(phase) + 1);
}

/// Completes "while ...".
[[nodiscard]] constexpr std::string_view doing(Phase phase) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"comparing digests", "preparing", "holding the gate",
                                       "pausing", "transferring", "resuming"});
  return kWords.at(static_cast<std::size_t>(phase));
}

/// A call of `update()`, `check()` or `together()`.
struct Request {
  enum class Kind : std::uint8_t { update, check, errand };

  Kind kind = Kind::update;
  Version version = 0;
  std::optional<std::vector<std::string>> subset = std::nullopt;

  bool operator==(const Request&) const = default;
};

struct Tally {
  double pause_seconds = 0;
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  bool changed = false;
};

struct Order {
  Attempt attempt = 0;
  Phase phase = Phase::prepare;
  Request request = {};             ///< in `prepare`
  std::uint64_t steps = 0;          ///< in `pause`
  bool reconnect = false;           ///< some rank has no connection, so all make a new one
  Bytes invitation = {};            ///< in `transfer`, to reconnect
  std::vector<Bytes> digests = {};  ///< in `compare`, each rank's
};

struct Answer {
  Attempt attempt = 0;
  Phase phase = Phase::prepare;
  std::optional<Fault> fault = std::nullopt;  ///< makes it a no
  bool disconnected = false;                  ///< in `prepare`
  std::uint64_t steps = 0;                    ///< in `hold`
  Bytes payload = {};                         ///< digests in `prepare`, or an invitation in `pause`
  Tally tally = {};                           ///< in `resume`
};

struct Outcome {
  Attempt attempt = 0;
  Phase reached = Phase::prepare;  ///< the last phase that any rank may have begun
  std::optional<Fault> fault = std::nullopt;
  bool all_answered = false;  ///< so nothing is left on the wire
  double seconds = 0;
  Tally highest = {};

  /// Whether every rank must abort its connection.
  [[nodiscard]] bool strands_transfers() const {
    return reached >= Phase::transfer && !all_answered;
  }
};

/// From a rank to the coordinator. A dead relay starves healthy ranks, so only these tell who is
/// to blame for a stall.
struct Heartbeat {
  Attempt attempt = 0;
  std::uint64_t progress = 0;  ///< grows while the rank gets anything done
  bool starved = false;        ///< it waits for the wire, and not for its own work
};

/// From the coordinator to a rank: it is alive, and keeps the deadline.
struct Pulse {};

/// From a rank to the coordinator: it takes no further part in that attempt.
struct Withdrawal {
  Attempt attempt = 0;
  Fault fault = {};
};

/// The sender's broadcaster is gone.
struct Farewell {};

using Message = std::variant<Order, Answer, Outcome, Heartbeat, Pulse, Withdrawal, Farewell>;

struct Letter {
  int to;
  Message message;
};

constexpr Phase last_enumerator(Phase /*unused*/) { return Phase::resume; }
constexpr Request::Kind last_enumerator(Request::Kind /*unused*/) { return Request::Kind::errand; }
auto fields(Is<Request> auto& it) { return std::tie(it.kind, it.version, it.subset); }
auto fields(Is<Tally> auto& it) {
  return std::tie(it.pause_seconds, it.bytes_sent, it.bytes_received, it.changed);
}
auto fields(Is<Order> auto& it) {
  return std::tie(it.attempt, it.phase, it.request, it.steps, it.reconnect, it.invitation,
                  it.digests);
}
auto fields(Is<Answer> auto& it) {
  return std::tie(it.attempt, it.phase, it.fault, it.disconnected, it.steps, it.payload, it.tally);
}
auto fields(Is<Outcome> auto& it) {
  return std::tie(it.attempt, it.reached, it.fault, it.all_answered, it.seconds, it.highest);
}
auto fields(Is<Heartbeat> auto& it) { return std::tie(it.attempt, it.progress, it.starved); }
auto fields(Is<Pulse> auto& /*unused*/) { return std::tie(); }
auto fields(Is<Withdrawal> auto& it) { return std::tie(it.attempt, it.fault); }
auto fields(Is<Farewell> auto& /*unused*/) { return std::tie(); }

}  // namespace weightcast::protocol
