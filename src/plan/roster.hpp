// Every rank's manifest, indexed by tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "plan/interner.hpp"
#include "plan/manifest.hpp"

namespace weightcast::plan {

enum class Side : std::uint8_t { trainer, rollout };

/// One entry of one group's manifest.
struct ShardRef {
  Index group;
  Index entry;
  Index parameter;  ///< in `Roster::parameters()`, on the rollout side
  Index box;        ///< for `Roster::box()`
  Index crop = 0;   ///< in a quantised piece, which of the entry's crops wants it
};

/// Identifies a set of ranks that hold the same pieces. Small tensors have separate sets.
using ReplicaSet = std::uint64_t;

/// Which ranks read buckets straight from one another's rings.
struct Sharing {
  /// For each rank, the first rank among its local peers, which are on one node. Empty if no rings
  /// are shared.
  std::vector<int> firsts = {};
  /// Only those first ranks use the transport, and none of their local peers is a trainer.
  bool through_firsts = false;

  [[nodiscard]] int first(int rank) const { return firsts.empty() ? rank : firsts[rank]; }
  [[nodiscard]] bool uses_transport(int rank) const {
    return !through_firsts || first(rank) == rank;
  }
};

class Roster {
 public:
  /// The ranks that have one manifest.
  struct Group {
    Side side;
    std::vector<int> ranks;
    Index first_parameter;
    Index entries;
    std::unordered_set<std::string> frozen = {};  ///< the names of the frozen tensors
    std::vector<std::int64_t> stream = {};        ///< the bytes of each entry, if they are streamed
  };
  struct Tensor {
    TensorSpec spec;
    int described_by;  ///< the first rank to name it
    std::vector<ShardRef> offers = {};
    std::vector<ShardRef> wants = {};               ///< without the frozen ones
    bool ignored = true;                            ///< by every rank that offers it
    std::optional<DType> narrowest = std::nullopt;  ///< of the dtypes to which engines cast it
    int narrowed_by = 0;                            ///< the first rank that casts it to `narrowest`
    std::vector<Index> feeds = {};                  ///< for the wants that have a derivation
    std::vector<ShardRef> unrounded = {};           ///< the wants that take it as float32
    bool untrained = false;                         ///< on every rank that offers it
  };
  /// A want that has a derivation.
  struct Feed {
    Index tensor;
    ShardRef want;
    Recipe recipe;
    std::vector<std::pair<Output, Index>> crops;  ///< each with its box, for `box()`
    /// The feeds that share its global scale, itself included, are [first_partner, end_partner).
    Index first_partner;
    Index end_partner;
  };
  struct Parameter : Manifest::Parameter {
    Index group = 0;
    Index entries = 0;
    Index frozen_entries = 0;
  };

  struct Tie : Manifest::Tie {
    int rank = 0;  ///< the first that has it
  };

  Roster() = default;
  /// For each rank, `nodes` gives its host's number, from 0, and `engines` its engine's unique
  /// number.
  Roster(std::vector<int> nodes, std::vector<int> engines, Sharing sharing = {})
      : nodes_(std::move(nodes)), engines_(std::move(engines)), sharing_(std::move(sharing)) {}

  /// Every rank must add the same manifests in the same order, and a rank is in at most one group
  /// of each side. Throws PlanError if an entry is unsound or contradicts an earlier one.
  void add(Side side, const Manifest& manifest, std::vector<int> ranks);
  /// Makes only the lowest rank of each of these sets send, because its replicas have diverged.
  void pin(const std::vector<ReplicaSet>& sets) { pinned_.insert(sets.begin(), sets.end()); }

  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  [[nodiscard]] const std::vector<int>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<int>& engines() const { return engines_; }
  [[nodiscard]] const Sharing& sharing() const { return sharing_; }
  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<Feed>& feeds() const { return feeds_; }
  [[nodiscard]] std::span<const Feed> partners(const Feed& feed) const {
    return std::span(feeds_).subspan(feed.first_partner, feed.end_partner - feed.first_partner);
  }
  [[nodiscard]] const Box& box(Index index) const { return boxes_[index]; }
  [[nodiscard]] std::optional<Index> find_tensor(const std::string& name) const;
  [[nodiscard]] const std::vector<Tie>& ties() const { return ties_; }
  [[nodiscard]] bool is_pinned(ReplicaSet set) const { return pinned_.contains(set); }
  [[nodiscard]] int first_rank(Index group) const { return groups_[group].ranks.front(); }
  [[nodiscard]] std::optional<Index> group_of(Side side, int rank) const;

 private:
  void count_bytes(std::int64_t bytes, const std::string& name, int rank);
  Tensor& tensor_for(const TensorSpec& spec, int rank);
  void add_feed(Index tensor, const ShardRef& want, const Derivation& derivation);

  std::vector<int> nodes_;
  std::vector<int> engines_;
  Sharing sharing_;
  std::vector<Group> groups_;
  std::vector<Tensor> tensors_;
  std::vector<Parameter> parameters_;
  std::vector<Feed> feeds_;
  std::unordered_map<std::string, Index> by_name_;
  std::vector<Tie> ties_;
  std::set<ReplicaSet> pinned_;
  Interner<Box> boxes_;
  std::int64_t total_bytes_ = 0;  // of every entry's whole tensor, and of every parameter when open
};

}  // namespace weightcast::plan
