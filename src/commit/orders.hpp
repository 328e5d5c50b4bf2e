// What the coordinator asks for in each phase, and what a rank replies.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/codec.hpp"
#include "commit/phase.hpp"
#include "membership/view.hpp"

namespace weightcast::commit {

using membership::ReplicaSet;

/// The coordinator numbers the trainer's calls from 1. The set-up is attempt 0.
using Attempt = Ticket;

/// One call, which every trainer rank must make alike.
struct Request {
  CallKind kind = CallKind::update;
  Version version = 0;
  std::optional<std::vector<std::string>> subset = std::nullopt;
  bool resumes_servers = true;
  std::optional<int> workers = std::nullopt;  ///< as in `Group::gather`
  bool is_catch_up = false;                   ///< an update of the provisional engines alone

  bool operator==(const Request&) const = default;
  [[nodiscard]] bool needs_engines() const {
    return kind == CallKind::update || kind == CallKind::check;
  }
  [[nodiscard]] bool is_among_trainers() const {
    return kind == CallKind::together || kind == CallKind::resume_servers;
  }
};

/// Identifies a route together with one of its sources.
using RouteKey = std::uint64_t;
[[nodiscard]] constexpr RouteKey route_key(std::uint32_t route, int source) {
  return (RouteKey{route} << 32U) | static_cast<std::uint32_t>(source);
}
/// The length of each patchable bucket of each route, in their order.
using Lengths = std::map<RouteKey, std::vector<std::uint32_t>>;

struct Prepare {
  Request request = {};
  bool is_traced = false;        ///< answers should bring their spans
  Bytes view = {};               ///< packed, for a rank that has yet to confirm this epoch
  bool sends_untrained = false;  ///< some rank needs the untrained tensors
  bool is_moot = false;          ///< as in Course
};
struct Read {};
struct PauseServers {};
struct PrepareWorkers {
  Prepare prepare;
};
struct Exchange {};
struct Connect {
  Bytes unique_id = {};
  std::map<int, Bytes> addresses = {};  ///< of the ranks on the same host
  Bytes transport_addresses = {};  ///< every rank's, as a compressed map, if the transport has any
};
struct Hold {};
struct Pause {
  std::uint64_t steps = 0;
};
struct Handshake {};
struct Transfer {
  bool may_start_over = false;  ///< if set, the sources are needed until the commit
  Lengths lengths = {};         ///< empty if the update is dense
};
struct Resume {};
struct Compare {
  std::map<int, Bytes> digests = {};
};
struct FinishServers {};
struct ResumeServers {};
struct RecoverServers {
  bool is_written = false;  ///< this attempt may have changed their weights
  bool may_resume = false;  ///< no attempt has left them torn
};

/// The index of an alternative is its Phase.
using Task = std::variant<Prepare, Read, PauseServers, PrepareWorkers, Exchange, Connect, Hold,
                          Pause, Handshake, Transfer, Resume, Compare, FinishServers, ResumeServers,
                          RecoverServers>;
static_assert(std::variant_size_v<Task> == static_cast<std::size_t>(last_enumerator(Phase())) + 1);

/// A digest of what a trainer rank holds in common with the other ranks of a replica set.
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

/// A rank sends these in the phase in which it reads its last shard or item.
struct Comparisons {
  std::vector<ReplicaDigest> replicas = {};
  std::vector<TieDigest> ties = {};
};

/// An update sends only changes if all ranks offer the same base.
struct DeltaOffer {
  /// The attempt whose committed weights the rank holds.
  std::optional<Attempt> base = std::nullopt;
  std::optional<DenseCause> no_base = std::nullopt;  ///< why it has no base
  Lengths packed = {};
  std::vector<RouteKey> awaited = {};  ///< the routes whose lengths the rank needs
};

struct Prepared {
  std::uint64_t plan = 0;  ///< the digest of the rank's plan
  bool has_streams = false;
  bool is_disconnected = false;
  bool has_new_links = false;
  DeltaOffer delta = {};
  /// The versions of the weights that a partial update would leave untouched on this rank.
  std::vector<Version> bases = {};
  Comparisons comparisons = {};
  Bytes result = {};  ///< the digests of a check, or the text of a gather
  /// The update may not omit the untrained tensors, so the rank has prepared nothing.
  bool needs_untrained = false;
};

struct Exchanged {
  Bytes address = {};    ///< of the control block for its local peers
  Bytes unique_id = {};  ///< from the coordinator's rank
  Bytes transport_address = {};
};

struct Held {
  std::uint64_t steps = 0;
};

/// A digest of all the buckets that one source sent along one route, as one rank saw them.
struct Checksum {
  std::uint32_t route = 0;
  int source = 0;
  std::uint64_t digest = 0;

  bool operator==(const Checksum&) const = default;
};

struct Checksums {
  std::vector<Checksum> packed = {};
  std::vector<Checksum> arrived = {};
};

struct Transferred {
  Checksums checksums = {};
  Comparisons comparisons = {};
};

struct RankStats {
  double pause_seconds = 0;
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  bool changed = false;
  std::int64_t patches = 0;  ///< how many the rank packed
  /// With deltas, the payload that it packed whole. Only the coordinator can tell why an update has
  /// no base, so what was sent whole for that reason is counted apart.
  std::map<DenseCause, std::int64_t> dense_bytes = {};
  std::int64_t baseless_bytes = 0;
};

/// The reply to a phase that needs only a yes.
struct Done {};

/// `read` is answered with Comparisons, and `resume` with RankStats.
using Reply = std::variant<Done, Prepared, Comparisons, Exchanged, Held, Transferred, RankStats>;

template <typename T>
  requires std::is_empty_v<T>
auto fields(T& /*it*/) {
  return std::tie();
}
auto fields(Is<Request> auto& it) {
  return std::tie(it.kind, it.version, it.subset, it.resumes_servers, it.workers, it.is_catch_up);
}
auto fields(Is<Prepare> auto& it) {
  return std::tie(it.request, it.is_traced, it.view, it.sends_untrained, it.is_moot);
}
auto fields(Is<PrepareWorkers> auto& it) { return std::tie(it.prepare); }
auto fields(Is<Connect> auto& it) {
  return std::tie(it.unique_id, it.addresses, it.transport_addresses);
}
auto fields(Is<Pause> auto& it) { return std::tie(it.steps); }
auto fields(Is<Transfer> auto& it) { return std::tie(it.may_start_over, it.lengths); }
auto fields(Is<Compare> auto& it) { return std::tie(it.digests); }
auto fields(Is<RecoverServers> auto& it) { return std::tie(it.is_written, it.may_resume); }
auto fields(Is<ReplicaDigest> auto& it) { return std::tie(it.set, it.tensor, it.digest); }
auto fields(Is<TieDigest> auto& it) { return std::tie(it.rank, it.tensors, it.digest); }
auto fields(Is<Comparisons> auto& it) { return std::tie(it.replicas, it.ties); }
auto fields(Is<DeltaOffer> auto& it) {
  return std::tie(it.base, it.no_base, it.packed, it.awaited);
}
auto fields(Is<Prepared> auto& it) {
  return std::tie(it.plan, it.has_streams, it.is_disconnected, it.has_new_links, it.delta, it.bases,
                  it.comparisons, it.result, it.needs_untrained);
}
auto fields(Is<Exchanged> auto& it) {
  return std::tie(it.address, it.unique_id, it.transport_address);
}
auto fields(Is<Held> auto& it) { return std::tie(it.steps); }
constexpr bool is_flat(const Checksum* /*unused*/) { return true; }
auto fields(Is<Checksums> auto& it) { return std::tie(it.packed, it.arrived); }
auto fields(Is<Transferred> auto& it) { return std::tie(it.checksums, it.comparisons); }
auto fields(Is<RankStats> auto& it) {
  return std::tie(it.pause_seconds, it.bytes_sent, it.bytes_received, it.changed, it.patches,
                  it.dense_bytes, it.baseless_bytes);
}

}  // namespace weightcast::commit
