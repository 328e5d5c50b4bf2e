// What ranks say to one another during an update.
//
// One trainer rank is also the coordinator. It orders each phase in turn, and orders the next once
// every rank has answered yes. An attempt that drops an engine, or finds that replicas differ,
// starts over in a new epoch. Each attempt ends with one outcome.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/codec.hpp"
#include "commit/fault.hpp"
#include "commit/phase.hpp"
#include "commit/team.hpp"
#include "weightcast/options.hpp"

namespace weightcast::commit {

using Time = std::chrono::steady_clock::time_point;

/// Counts a trainer rank's requests, from 1, so that all mean the same one.
using Attempt = std::uint64_t;

/// One run through the phases. A message with any other stamp than the present one is ignored.
struct Stamp {
  Attempt attempt = 0;
  Epoch epoch = 0;

  bool operator==(const Stamp&) const = default;
};

/// A call of `update()`, `check()`, `validate()` or `together()`.
struct Request {
  enum class Kind : std::uint8_t { update, check, validation, errand };

  Kind kind = Kind::update;
  Version version = 0;
  std::optional<std::vector<std::string>> subset = std::nullopt;
  bool traced = false;  ///< answers should bring their spans; the coordinator's alone counts

  [[nodiscard]] bool names_version() const {
    return kind == Kind::update || kind == Kind::validation;
  }
  [[nodiscard]] bool is_among_trainers() const {
    return kind == Kind::validation || kind == Kind::errand;
  }
};

/// Brings a rank into the present epoch.
struct Charter {
  Team team;
  /// One for each engine that has ever been admitted, without those that this rank has confirmed.
  std::vector<Bytes> records = {};
  std::uint32_t first_record = 0;
};

/// Stands for a route and one of its sources.
using RouteKey = std::uint64_t;
/// How long each of a way's patchable buckets is, in their order.
using Lengths = std::map<RouteKey, std::vector<std::uint32_t>>;

/// A rank's word on sending only changes, which happens if all ranks have the same base.
struct DeltaOffer {
  std::optional<Attempt> base = std::nullopt;  ///< whose commit it still holds
  Lengths packed = {};
  std::vector<RouteKey> awaited = {};  ///< whose lengths it needs
};

struct Order {
  Stamp stamp = {};
  Phase phase = Phase::prepare;
  Request request = {};                           ///< in `prepare`
  std::optional<Charter> charter = std::nullopt;  ///< in `prepare`
  bool may_start_over = false;                    ///< so the sources are needed until the commit
  std::uint64_t steps = 0;                        ///< in `pause`
  OptionalPhases optional = {};
  Bytes unique_id = {};                 ///< in `connect`
  std::map<int, Bytes> addresses = {};  ///< likewise: those of the ranks on the same host
  std::map<int, Bytes> digests = {};    ///< in `compare`, each rank's
  Lengths lengths = {};                 ///< in `transfer`, unless the update is dense
};

/// Of all the buckets that one source sent along one route, as one rank saw them.
struct Checksum {
  std::uint32_t route = 0;
  int source = 0;
  bool at_source = false;  ///< as they were packed, and not as they arrived
  std::uint64_t digest = 0;
};

/// Of what a trainer rank holds in common with the other ranks of a set.
struct ReplicaDigest {
  ReplicaSet set = 0;
  std::string tensor;  ///< in a pinned set; otherwise it is empty, and the digest is of all
  std::uint64_t digest = 0;
};

/// A trainer rank's share of a sum that is zero if two tensors are equal.
struct TieDigest {
  int rank = 0;  ///< that ties them
  std::string tensors;
  std::uint64_t digest = 0;
};

struct Comparisons {
  std::vector<ReplicaDigest> replicas = {};
  std::vector<TieDigest> ties = {};
};

/// A stretch of a rank's work. In an answer, times are relative to that answer, so hosts need no
/// common clock. In an outcome they are relative to the announcement.
struct Span {
  std::string name;
  double begin = 0;
  double end = 0;
  std::int64_t bytes = 0;
};

struct RankStats {
  double pause_seconds = 0;
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  bool changed = false;
  std::int64_t patches = 0;  ///< that it packed; in an account, that all did
};

struct Answer {
  Stamp stamp = {};
  Phase phase = Phase::prepare;
  std::optional<Fault> fault = std::nullopt;  ///< makes it a no
  double busy_seconds = 0;                    ///< not waiting for other ranks
  std::vector<Span> spans = {};
  bool disconnected = false;             ///< in `prepare`
  bool has_new_links = false;            ///< in `prepare`
  DeltaOffer delta = {};                 ///< in `prepare`
  Bytes payload = {};                    ///< digests in `prepare`, or an address in `invite`
  Bytes unique_id = {};                  ///< in `invite`, from the coordinator's rank
  std::uint64_t steps = 0;               ///< in `hold`
  std::vector<Checksum> checksums = {};  ///< in `transfer`
  RankStats stats = {};                  ///< in `resume`
  std::uint64_t plan = 0;                ///< in `prepare`: its digest
  bool has_streams = false;              ///< in `prepare`
  /// In `prepare`: the versions of which this rank holds what the update leaves, if it leaves any.
  std::vector<Version> bases = {};
  Comparisons comparisons = {};  ///< in the phase in which the last shard or item is read
};

struct Drop {
  std::optional<int> engine_number;
  std::vector<int> ranks;
  std::string reason;
};

/// What the coordinator saw of an attempt.
struct UpdateStats {
  double seconds = 0;
  std::map<Phase, double> phase_seconds = {};
  RankStats highest = {};
  int slowest_rank = 0;
  double slowest_seconds = 0;
  int engines = 0;
  std::vector<Drop> dropped = {};
  std::vector<int> joined = {};
  std::vector<std::string> diverged = {};
  std::map<int, std::vector<Span>> spans = {};  ///< for the coordinator's rank alone
};

struct Outcome {
  Stamp stamp = {};
  Phase reached = Phase::prepare;  ///< the last phase that any rank may have begun
  std::optional<Fault> fault = std::nullopt;
  bool strands_transfers = false;  ///< so every rank must abort its connection
  bool starts_over = false;        ///< the attempt goes on, in an epoch that avoids the fault
  UpdateStats stats = {};
};

/// From a rank to the coordinator. A dead relay starves healthy ranks, so only these tell who is
/// to blame for a stall.
struct Heartbeat {
  Stamp stamp = {};
  std::uint64_t progress = 0;  ///< grows while the rank gets anything done
  bool starved = false;        ///< it waits for the wire, and not for its own work
  bool answers_probe = false;
  std::optional<Fault> wire_fault = std::nullopt;  ///< what broke its connection in this phase
};

/// From the coordinator to a rank: it is alive, and keeps the deadline.
struct LeaderHeartbeat {
  Stamp stamp = {};
  /// A connection has broken, and only who is silent tells at which end. It wants a heartbeat now.
  bool is_probe = false;
};

/// From a rank to the coordinator: it takes no further part in that attempt.
struct AbortRequest {
  Attempt attempt = 0;
  Fault fault = {};
};

/// From the coordinator to a rank: the job goes on without it.
struct Evict {
  Fault fault = {};
};

/// The sender's broadcaster is gone.
struct Leave {
  bool on_purpose = false;  ///< it called `leave()`
};

using Message =
    std::variant<Order, Answer, Outcome, Heartbeat, LeaderHeartbeat, AbortRequest, Evict, Leave>;

struct Letter {
  int to;
  Message message;
};

/// A message as it travels, headed by the build id and its job.
[[nodiscard]] Bytes seal(JobId job, const Message& message);
/// Throws a Failure that says why, unless the bytes are a sound message of this build and job.
[[nodiscard]] Message unseal(JobId job, std::span<const std::byte> bytes);

constexpr Request::Kind last_enumerator(Request::Kind /*unused*/) { return Request::Kind::errand; }
auto fields(Is<OptionalPhases> auto& it) { return std::tie(it.read, it.reconnect, it.handshake); }
auto fields(Is<Stamp> auto& it) { return std::tie(it.attempt, it.epoch); }
auto fields(Is<Request> auto& it) { return std::tie(it.kind, it.version, it.subset, it.traced); }
auto fields(Is<Charter> auto& it) { return std::tie(it.team, it.records, it.first_record); }
auto fields(Is<DeltaOffer> auto& it) { return std::tie(it.base, it.packed, it.awaited); }
auto fields(Is<Order> auto& it) {
  return std::tie(it.stamp, it.phase, it.request, it.charter, it.may_start_over, it.steps,
                  it.optional, it.unique_id, it.addresses, it.digests, it.lengths);
}
auto fields(Is<Checksum> auto& it) {
  return std::tie(it.route, it.source, it.at_source, it.digest);
}
auto fields(Is<ReplicaDigest> auto& it) { return std::tie(it.set, it.tensor, it.digest); }
auto fields(Is<TieDigest> auto& it) { return std::tie(it.rank, it.tensors, it.digest); }
auto fields(Is<Comparisons> auto& it) { return std::tie(it.replicas, it.ties); }
auto fields(Is<Span> auto& it) { return std::tie(it.name, it.begin, it.end, it.bytes); }
auto fields(Is<RankStats> auto& it) {
  return std::tie(it.pause_seconds, it.bytes_sent, it.bytes_received, it.changed, it.patches);
}
auto fields(Is<Answer> auto& it) {
  return std::tie(it.stamp, it.phase, it.fault, it.busy_seconds, it.spans, it.disconnected,
                  it.has_new_links, it.delta, it.payload, it.unique_id, it.steps, it.checksums,
                  it.stats, it.plan, it.has_streams, it.bases, it.comparisons);
}
auto fields(Is<Drop> auto& it) { return std::tie(it.engine_number, it.ranks, it.reason); }
auto fields(Is<UpdateStats> auto& it) {
  return std::tie(it.seconds, it.phase_seconds, it.highest, it.slowest_rank, it.slowest_seconds,
                  it.engines, it.dropped, it.joined, it.diverged, it.spans);
}
auto fields(Is<Outcome> auto& it) {
  return std::tie(it.stamp, it.reached, it.fault, it.strands_transfers, it.starts_over, it.stats);
}
auto fields(Is<Heartbeat> auto& it) {
  return std::tie(it.stamp, it.progress, it.starved, it.answers_probe, it.wire_fault);
}
auto fields(Is<LeaderHeartbeat> auto& it) { return std::tie(it.stamp, it.is_probe); }
auto fields(Is<AbortRequest> auto& it) { return std::tie(it.attempt, it.fault); }
auto fields(Is<Evict> auto& it) { return std::tie(it.fault); }
auto fields(Is<Leave> auto& it) { return std::tie(it.on_purpose); }

}  // namespace weightcast::commit
