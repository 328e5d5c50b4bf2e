// What the coordinator and the participants say to one another.
//
// The coordinator orders each phase in turn, and orders the next once every rank that has a part in
// it has answered yes. An attempt that drops an engine, or finds that replicas differ, starts over
// in a new epoch. Each attempt ends with one final outcome.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/fault.hpp"
#include "commit/orders.hpp"
#include "membership/member_list.hpp"

namespace weightcast::commit {

using membership::Departure;
using membership::Diagnosis;
using membership::View;
using Time = std::chrono::steady_clock::time_point;

/// What never changes in a job.
struct Rules {
  int coordinator = 0;
  Seconds timeout{};
  Mode mode = Mode::in_place;
  std::optional<int> min_engines = std::nullopt;
  // Only the coordinator's rank uses these two.
  bool is_traced = false;
  std::map<int, std::string> servers = {};  ///< each initial one's name, by its engine's number

  [[nodiscard]] Seconds heartbeat_interval() const { return std::min(timeout / 8, Seconds(1)); }
};

/// Identifies one run through the phases, so that messages of an earlier run are not acted on.
struct Stamp {
  Attempt attempt = 0;
  membership::Epoch epoch = 0;

  bool operator==(const Stamp&) const = default;
};

struct Order {
  Stamp stamp = {};
  Task task = {};
  /// In an update, the phase that the others may begin once this rank has answered yes.
  std::optional<Phase> next = std::nullopt;

  [[nodiscard]] Phase phase() const { return static_cast<Phase>(task.index()); }
  /// Null unless this order tells the rank what the call is.
  [[nodiscard]] const Prepare* prepare() const {
    const auto* for_workers = std::get_if<PrepareWorkers>(&task);
    return for_workers != nullptr ? &for_workers->prepare : std::get_if<Prepare>(&task);
  }
};

/// A stretch of a rank's work. In an answer, times are relative to that answer, so hosts need no
/// common clock. In an outcome they are relative to the announcement.
struct Span {
  std::string name;
  double begin = 0;
  double end = 0;
  std::int64_t bytes = 0;
};

struct Answer {
  Stamp stamp = {};
  Phase phase = Phase::prepare;
  std::optional<Fault> fault = std::nullopt;  ///< if set, the answer is a no
  Reply reply = {};
  double busy_seconds = 0;  ///< spent on the rank's own work, and not on waiting for others
  std::vector<Span> spans = {};
};

/// What the coordinator saw of an attempt.
struct UpdateStats {
  double seconds = 0;
  std::map<Phase, double> phase_seconds = {};
  /// The maxima over all ranks, except that patches and dense bytes are sums.
  RankStats highest = {};
  int slowest_rank = 0;
  double slowest_seconds = 0;
  int engines = 0;
  std::vector<membership::Drop> dropped = {};
  std::vector<int> joined = {};
  std::vector<std::string> diverged = {};
  std::map<int, std::vector<Span>> spans = {};  ///< for the coordinator's rank alone
};

struct Outcome {
  /// After anything but `end`, the rank winds up and then waits for more of the same attempt.
  enum class Then : std::uint8_t { end, start_over, recover_servers };

  Stamp stamp = {};
  Phase reached = Phase::prepare;  ///< the last phase that any rank may have begun
  std::optional<Fault> fault = std::nullopt;
  bool strands_transfers = false;  ///< if set, every rank must abort its connection
  Then then = Then::end;
  std::vector<int> silent = {};  ///< the ranks whose silence caused the fault
  UpdateStats stats = {};
  std::map<int, Bytes> results = {};  ///< of a gather

  [[nodiscard]] bool is_final() const { return then == Then::end; }
};

/// From a rank to the coordinator. When a relay dies, healthy ranks stop receiving too, so only
/// heartbeats show which rank caused a stall.
struct Heartbeat {
  Stamp stamp = {};
  std::uint64_t progress = 0;  ///< grows while the rank gets anything done
  bool starved = false;        ///< it waits for the transport, and not for its own work
  bool answers_probe = false;
  std::optional<Fault> transport_fault = std::nullopt;  ///< what broke its connection in this phase
};

/// From the coordinator to a rank: the coordinator is alive, and keeps the deadline.
struct LeaderHeartbeat {
  Stamp stamp = {};
  /// Asks for a heartbeat at once. A connection has broken, and the rank that does not answer is
  /// the end that failed.
  bool is_probe = false;
};

/// From a rank to the coordinator: it takes no further part in that attempt. A rank that gives up
/// before the coordinator has announced the call names the call instead.
struct AbortRequest {
  std::variant<Attempt, Request> call = {};
  Fault fault = {};
};

/// From a rank to the coordinator, which sends it straight back. Messages keep their order, so the
/// rank has then heard all that the coordinator had decided.
struct Ping {
  Attempt attempt = 0;
};

/// From the coordinator to a rank: the job goes on without that rank.
struct Evict {
  Fault fault = {};
};

/// The sender's Broadcaster is gone. RankProtocol also turns the death of a peer into this.
struct Leave {
  Departure how = Departure::closed;
};

using Message = std::variant<Order, Answer, Outcome, Heartbeat, LeaderHeartbeat, AbortRequest, Ping,
                             Evict, Leave>;
using Outgoing = membership::Outgoing<Message>;

constexpr Outcome::Then last_enumerator(Outcome::Then /*unused*/) {
  return Outcome::Then::recover_servers;
}
auto fields(Is<Stamp> auto& it) { return std::tie(it.attempt, it.epoch); }
auto fields(Is<Order> auto& it) { return std::tie(it.stamp, it.task, it.next); }
auto fields(Is<Span> auto& it) { return std::tie(it.name, it.begin, it.end, it.bytes); }
auto fields(Is<Answer> auto& it) {
  return std::tie(it.stamp, it.phase, it.fault, it.reply, it.busy_seconds, it.spans);
}
auto fields(Is<UpdateStats> auto& it) {
  return std::tie(it.seconds, it.phase_seconds, it.highest, it.slowest_rank, it.slowest_seconds,
                  it.engines, it.dropped, it.joined, it.diverged, it.spans);
}
auto fields(Is<Outcome> auto& it) {
  return std::tie(it.stamp, it.reached, it.fault, it.strands_transfers, it.then, it.silent,
                  it.stats, it.results);
}
auto fields(Is<Heartbeat> auto& it) {
  return std::tie(it.stamp, it.progress, it.starved, it.answers_probe, it.transport_fault);
}
auto fields(Is<LeaderHeartbeat> auto& it) { return std::tie(it.stamp, it.is_probe); }
auto fields(Is<AbortRequest> auto& it) { return std::tie(it.call, it.fault); }
auto fields(Is<Ping> auto& it) { return std::tie(it.attempt); }
auto fields(Is<Evict> auto& it) { return std::tie(it.fault); }
auto fields(Is<Leave> auto& it) { return std::tie(it.how); }

}  // namespace weightcast::commit
