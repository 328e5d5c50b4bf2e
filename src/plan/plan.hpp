// Who sends which bytes to whom, in which bucket and round. A pure function of the roster, so
// every rank arrives at the same plan.
//
//   tensors -> pieces -> waves -> loads -> routes -> rounds
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/interner.hpp"
#include "plan/roster.hpp"
#include "weightcast/options.hpp"

namespace weightcast::plan {

/// Patterns for the tensors of a partial update, or nothing for a full one.
using Subset = std::optional<std::vector<std::string>>;

/// A box of one tensor, all of which the same groups hold and the same groups want.
struct Piece {
  Index tensor;
  Index box;  ///< in `Plan::boxes`
  /// Offers are [first_offer, first_want) of `Plan::claims`, and wants [first_want, end).
  Index first_offer;
  Index first_want;
  Index end;
  Index wave = 0;  ///< 0 if it lands in place everywhere, and nothing is streamed
  /// If its source quantises it. The values and the scales are two pieces, with the same claims.
  std::optional<Coding> coding = std::nullopt;
  bool unrounded = false;  ///< it travels as float32, whatever its tensor's dtype
};

/// A run of a piece's elements as they travel, in row-major order.
struct Chunk {
  Index piece;
  std::int64_t first;
  std::int64_t count;
  std::int64_t offset;  ///< in the bucket, in bytes
};

/// The contents of a bucket: [first_chunk, end_chunk) of `Plan::chunks`.
struct BucketContents {
  Index first_chunk;
  Index end_chunk;
  std::int64_t bytes = 0;
  std::int64_t payload = 0;  ///< without the gaps that align the chunks
  bool patchable = false;    ///< it may travel as a delta
};

struct Route {
  enum class Kind : std::uint8_t {
    local,      ///< it stays at its source, which is the one receiver or has readers
    relay,      ///< from a source to each receiver in turn, one hop a round
    broadcast,  ///< to every rank in one round; only the receivers keep it
  };

  /// A rank that unpacks each bucket from a neighbour's ring.
  struct Reader {
    int rank;
    std::optional<std::size_t> position;  ///< of that neighbour in `receivers`, or else the source
  };

  Kind kind;
  std::vector<int> sources;  ///< each bucket comes from one of them
  std::vector<int> receivers;
  std::vector<Reader> readers = {};

  /// How many rounds after leaving its source a bucket is at `receivers[position]`.
  [[nodiscard]] Index lag(std::optional<std::size_t> position) const {
    return kind == Kind::relay ? static_cast<Index>(position.value_or(0)) : 0;
  }
};

/// One message.
struct Bucket {
  Index load;
  Index route;
  int source;
  Index round;  ///< in which it leaves the source
};

/// What an update does to a parameter.
enum class Write : std::uint8_t {
  none,
  some,            ///< some of what is not frozen
  all_but_frozen,  ///< enough to make it valid, but its frozen parts must survive
  whole,
};

struct Plan {
  Interner<Box> boxes;
  std::vector<ShardRef> refs;
  std::vector<Piece> pieces;
  std::vector<Write> writes;  ///< for each of the roster's parameters
  std::vector<bool> encoded;  ///< likewise: whether it arrives quantised

  Index waves = 0;
  std::vector<std::int64_t> open_bytes;  ///< for each group, in its largest wave or to quantise
  /// If any trainer rank streams: for each wave from 1, how many items have been read by its start.
  std::vector<Index> stream_ends;

  std::int64_t bucket_bytes = 0;  ///< as given, or as chosen
  std::vector<Chunk> chunks;
  std::vector<BucketContents> loads;
  std::vector<Route> routes;
  std::vector<Bucket> buckets;  ///< within a round, transfers and unpacking keep this order
  Index rounds = 0;

  [[nodiscard]] std::span<const ShardRef> offers(const Piece& piece) const {
    return std::span(refs).subspan(piece.first_offer, piece.first_want - piece.first_offer);
  }
  [[nodiscard]] std::span<const ShardRef> wants(const Piece& piece) const {
    return std::span(refs).subspan(piece.first_want, piece.end - piece.first_want);
  }
  /// As it travels.
  [[nodiscard]] Shape extent(const Piece& piece) const {
    const Shape& held = boxes[piece.box].extent;
    return piece.coding ? in_blocks(held, piece.coding->step()) : held;
  }
};

/// As it travels.
[[nodiscard]] inline DType dtype_of(const Roster& roster, const Piece& piece) {
  if (piece.coding) {
    return piece.coding->dtype();
  }
  return piece.unrounded ? DType::float32 : roster.tensors()[piece.tensor].spec.dtype;
}
[[nodiscard]] inline std::int64_t bytes_of(const Roster& roster, const Plan& plan,
                                           const Piece& piece) {
  return plan.extent(piece).elements() * size_of(dtype_of(roster, piece));
}

/// The ranks that hold a piece, if there are several.
[[nodiscard]] std::optional<ReplicaSet> replicas_of(const Roster& roster, const Plan& plan,
                                                    const Piece& piece);

/// Tells this plan from any that moves other bytes, or moves them in another order.
[[nodiscard]] std::uint64_t digest_of(const Roster& roster, const Plan& plan);

/// Throws PlanError, with names, if a wanted element has no source, an engine lacks an offered one,
/// a layout would have to invert and cannot, or a new version would hold nothing new. Buckets are
/// sized for NCCL only if `options` names it, so the caller settles an automatic transport first.
[[nodiscard]] Plan make_plan(const Roster& roster, const Options& options,
                             const Subset& subset = std::nullopt);

}  // namespace weightcast::plan
