// Who is in the job. Every rank derives its plan and its connections from a View alone.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/codec.hpp"
#include "control/socket.hpp"
#include "weightcast/options.hpp"
#include "weightcast/setup.hpp"

namespace weightcast {
constexpr Transport last_enumerator(Transport /*unused*/) { return Transport::torch; }
/// The list of devices is not encoded.
auto fields(Is<Setup::Ucx> auto& it) {
  return std::tie(it.version, it.obstacle, it.has_rdma, it.has_cuda, it.has_cuda_ipc);
}
}  // namespace weightcast

namespace weightcast::membership {

/// Counts a job's changes of membership, from 0.
using Epoch = std::uint64_t;
/// The digest of a packed manifest, which replicas share.
using ManifestId = std::uint64_t;
/// Identifies a set of trainer ranks that hold copies of the same pieces, as in the plan.
using ReplicaSet = std::uint64_t;

/// What a process knows of its place before it has a rank in a World over a store.
struct Seat {
  std::optional<int> engine;  ///< none for the trainer's ranks
  int rank = 0;
  int size = 1;
  int engines = 0;            ///< how many the trainer waits for
  bool is_returning = false;  ///< the process was with an earlier trainer

  /// "trainer rank 2", or "rank 0 of engine 3".
  [[nodiscard]] std::string name() const;
  /// Returns why the seat is invalid, or nothing if it is valid.
  [[nodiscard]] std::optional<std::string> flaw() const;
};

/// One rank. Its World fills in the first three fields, its Broadcaster the next seven, and rank 0
/// the last three.
struct Member {
  std::string host;
  Seat seat = {};
  control::Address address = {};  ///< of its TCP transport, if it has one

  std::string memory_domain = {};  ///< ranks with equal domains can map one another's memory
  std::string gpu = {};            ///< unique in the cluster, or empty
  /// The settings that must match on all ranks for NCCL to connect, as text. The list is empty in a
  /// build without NCCL.
  std::vector<std::string> nccl = {};
  std::vector<std::string> nccl_on_host = {};  ///< likewise, but only among the ranks of one host
  int switch_links = 0;                        ///< the NVLinks to an NVSwitch that NCCL may use
  std::optional<int> engine_number = std::nullopt;  ///< the user's
  Setup::Ucx ucx = {};                              ///< blank unless `should_load_ucx`

  std::optional<ManifestId> offers = std::nullopt;  ///< on a trainer rank
  std::optional<ManifestId> wants = std::nullopt;   ///< on a rollout rank
  std::optional<int> engine = std::nullopt;         ///< likewise: the lowest rank of its engine

  [[nodiscard]] bool is_trainer() const { return offers.has_value(); }
};

/// By rank. A rank is never given out twice in a job, so the numbers have gaps.
using Members = std::map<int, Member>;

struct View {
  Epoch epoch = 0;
  Transport transport = Transport::automatic;
  Members members = {};
  std::map<ManifestId, Bytes> manifests = {};  ///< packed, as in `membership/manifests.hpp`
  std::vector<ReplicaSet> pinned = {};  ///< their ranks have differed, so only the lowest sends

  /// Adds a rank with its packed manifests. Add the ranks of an engine in ascending order.
  void add(int rank, Member member, const std::optional<Bytes>& offers,
           const std::optional<Bytes>& wants);
  /// Adds the ranks of another view.
  void merge(const View& other);
  /// Also forgets the manifests that no other rank has.
  void remove(const std::vector<int>& ranks);

  [[nodiscard]] bool has(int rank) const { return members.contains(rank); }
  [[nodiscard]] bool trains(int rank) const { return has(rank) && members.at(rank).is_trainer(); }
  [[nodiscard]] std::vector<int> ranks() const;
  [[nodiscard]] std::vector<int> ranks_of(int engine) const;
  /// The lowest rank of the engine to which the user gave that number.
  [[nodiscard]] std::optional<int> find_engine(std::optional<int> number) const;
  [[nodiscard]] int count_engines() const;
  /// "rank 3 on host7".
  [[nodiscard]] std::string name(int rank) const;
};

/// A view as it travels. Unpacking throws a Failure unless its numbers are safe to use as indices.
[[nodiscard]] Bytes pack_view(const View& view);
[[nodiscard]] View unpack_view(const Bytes& packed);

auto fields(Is<Seat> auto& it) {
  return std::tie(it.engine, it.rank, it.size, it.engines, it.is_returning);
}
auto fields(Is<Member> auto& it) {
  return std::tie(it.host, it.seat, it.address, it.memory_domain, it.gpu, it.nccl, it.nccl_on_host,
                  it.switch_links, it.engine_number, it.ucx, it.offers, it.wants, it.engine);
}
auto fields(Is<View> auto& it) {
  return std::tie(it.epoch, it.transport, it.members, it.manifests, it.pinned);
}

}  // namespace weightcast::membership
