// One rank's part of a plan, down to copy tables and ring slots. It holds indices and offsets,
// never names or addresses.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "plan/links.hpp"
#include "plan/plan.hpp"

namespace weightcast::plan {

/// A box of the codes or the scales that quantising a copy's box gives.
struct QuantisedBox {
  Recipe recipe;
  Crop crop;
  Index place = 0;  ///< on an engine, which of the entry's crops it lands in
  /// On a trainer, the other floats under the global scale: an entry of each, and a box relative
  /// to it.
  std::vector<std::pair<Index, Box>> partners = {};

  [[nodiscard]] Coding coding() const { return recipe.coding(crop.output); }
};

/// A run of a box's elements in one of this rank's manifest entries, and its place in a bucket.
struct Copy {
  Index entry;
  Box box;  ///< relative to the entry's own box
  std::int64_t first;
  std::int64_t count;
  std::int64_t offset;
  /// If set, the run is of this instead. A trainer's boxes may then extend beyond their entries,
  /// into the rank's other shards of those tensors.
  std::shared_ptr<const QuantisedBox> quantised = nullptr;
  bool unrounded = false;  ///< as in Piece
};

struct Probe;

/// The copy of `chunk` for one of the shards that offer or want its piece.
[[nodiscard]] Copy copy_of(const Roster& roster, const Plan& plan, const Chunk& chunk,
                           const ShardRef& ref);

/// What this rank does with one bucket. It packs, receives or borrows the bucket, and may then
/// forward it, lend it to local peers, and unpack it.
struct BucketOp {
  Index bucket = 0;  ///< an index into the plan, as is `route`
  Index route = 0;
  int source = 0;
  std::int64_t bytes = 0;
  std::int64_t payload = 0;
  Index wave = 0;
  bool patchable = false;
  std::vector<Copy> packs;    ///< from the trainer manifest
  std::vector<Copy> unpacks;  ///< into the rollout manifest; those of one chunk are adjacent
  std::vector<Index> opens;   ///< parameters to restore before unpacking
  std::vector<Index> closes;  ///< parameters to post-process after it

  std::optional<int> lender;  ///< the bucket lies in that rank's ring, and takes no slot here
  std::vector<int> readers;   ///< the local peers that borrow the bucket from this rank
  /// Whether the bucket counts as received, and as sent. Readers count as if it were relayed
  /// through them, so that the statistics do not depend on where ranks run.
  bool arrives = false;
  bool leaves = false;

  Index first_round = 0;  ///< in `RankSchedule::rounds`; once that completes, the bytes are here
  Index last_round = 0;
  Index slot = 0;
  std::optional<Index> follows;  ///< the op that used the slot before this one
};

/// An odd key that identifies one chunk of one bucket, and is the same on every rank.
[[nodiscard]] std::uint64_t key_of(const BucketOp& op, const Copy& copy);

/// Whether an unpack writes the same chunk as the previous unpack, to another destination.
[[nodiscard]] inline bool repeats_chunk(const BucketOp& op, std::size_t unpack) {
  return unpack > 0 && op.unpacks[unpack - 1].offset == op.unpacks[unpack].offset;
}

struct Hop {
  using Kind = Link::Kind;

  Kind kind;
  int peer;
  Index op;
};

struct RankSchedule {
  struct Round {
    std::vector<Hop> hops;
    Index ops_begun = 0;  ///< by the end of this round
  };

  std::vector<BucketOp> ops;          ///< in the order in which they begin and are unpacked
  std::vector<Round> rounds;          ///< the plan's rounds in which this rank takes part
  Links links;                        ///< that those rounds use
  std::vector<Write> writes;          ///< for each parameter of the rollout manifest
  std::vector<Quantiser> quantisers;  ///< for each of its entries
  std::vector<Index>
      bucketless;  ///< written parameters that no bucket touches, being empty or padding
  std::vector<Index> stream_ends;  ///< as in the plan
  /// See `plan/probes.hpp`. They are shared with a snapshot, which may outlive the plan.
  std::shared_ptr<const std::vector<Probe>> probes;
  std::uint64_t plan_digest = 0;

  /// The payload that this rank packs and no delta could carry.
  std::map<DenseCause, std::int64_t> dense_bytes;

  Index slots = 0;
  std::int64_t slot_bytes = 0;
  std::int64_t buckets = 0;  ///< in the whole plan
};

[[nodiscard]] RankSchedule make_schedule(const Roster& roster, const Plan& plan, int rank,
                                         int ring_slots);

}  // namespace weightcast::plan
