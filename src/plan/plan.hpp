// A plan says which rank sends which bytes to which, in which bucket and round. It is a pure
// function of the roster, so every rank computes the same plan.
//
//   tensors -> pieces -> waves -> buckets -> routes -> rounds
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

/// Which side quantises the floats of an engine's entry in an update.
enum class Quantiser : std::uint8_t { nobody, trainer, engine };

/// A box of one tensor, all of which the same groups hold and the same groups want.
struct Piece {
  Index tensor;
  Index box;  ///< in `Plan::boxes`
  /// The shards that offer the piece are [first_offer, first_want) of `Plan::refs`, and those that
  /// want it are [first_want, end).
  Index first_offer;
  Index first_want;
  Index end;
  Index wave = 0;  ///< 0 if it lands in place everywhere, and nothing is streamed
  /// A box of the codes or the scales that a source makes of the piece's box, and sends instead.
  struct Quantised {
    Index feed;  ///< one of those that want it, for its recipe and its partners
    Output output;
    Index box;  ///< in `Plan::boxes`
  };
  std::optional<Quantised> quantised = std::nullopt;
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
    local,      ///< not sent: the source is the only receiver, or its local peers read it
    relay,      ///< from a source to each receiver in turn, one hop a round
    broadcast,  ///< to every rank in one round; only the receivers keep it
  };

  /// A rank that unpacks each bucket directly from a local peer's ring.
  struct Reader {
    int rank;
    std::optional<std::size_t> position;  ///< of that peer in `receivers`; empty for the source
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
  Index contents;
  Index route;
  int source;
  Index round;  ///< in which it leaves the source
};

/// What an update does to a parameter.
enum class Write : std::uint8_t {
  none,
  some,            ///< a part of what is not frozen is written
  all_but_frozen,  ///< the parameter becomes valid, but its frozen parts must be preserved
  whole,
};

/// The planner throws UsageError as soon as its work passes one of these limits.
struct Limits {
  std::int64_t shard_pieces = INT64_MAX;  ///< the pieces of each shard, summed over the shards
  std::int64_t bucket_ranks = INT64_MAX;  ///< the sources and receivers, summed over the buckets
};

struct Plan {
  Interner<Box> boxes;
  std::vector<ShardRef> refs;
  std::vector<Piece> pieces;
  std::vector<Write> writes;                       ///< for each of the roster's parameters
  std::vector<std::vector<Quantiser>> quantisers;  ///< for each entry of each rollout group
  /// For each parameter, the memory of its layout and of the floats that its engine quantises.
  std::vector<std::int64_t> parameter_bytes;

  Index waves = 0;
  /// For each group, the extra memory that its largest wave or its quantising needs.
  std::vector<std::int64_t> open_bytes;
  /// If any trainer rank streams: for each wave from 1, how many items have been read by its start.
  std::vector<Index> stream_ends;

  std::int64_t bucket_bytes = 0;  ///< as given, or as chosen
  std::vector<Chunk> chunks;
  std::vector<BucketContents> contents;
  std::vector<Route> routes;
  std::vector<Bucket> buckets;  ///< within a round, transfers and unpacking keep this order
  Index rounds = 0;

  [[nodiscard]] std::span<const ShardRef> offers(const Piece& piece) const {
    return std::span(refs).subspan(piece.first_offer, piece.first_want - piece.first_offer);
  }
  [[nodiscard]] std::span<const ShardRef> wants(const Piece& piece) const {
    return std::span(refs).subspan(piece.first_want, piece.end - piece.first_want);
  }
  /// The piece's shape as it is sent, after any quantisation.
  [[nodiscard]] Shape extent(const Piece& piece) const {
    return boxes[piece.quantised ? piece.quantised->box : piece.box].extent;
  }
};

[[nodiscard]] inline Coding coding_of(const Roster& roster, const Piece::Quantised& quantised) {
  return roster.feeds()[quantised.feed].recipe.coding(quantised.output);
}
/// The piece's dtype as it is sent.
[[nodiscard]] inline DType dtype_of(const Roster& roster, const Piece& piece) {
  if (piece.quantised) {
    return coding_of(roster, *piece.quantised).dtype();
  }
  return piece.unrounded ? DType::float32 : roster.tensors()[piece.tensor].spec.dtype;
}
[[nodiscard]] inline std::int64_t bytes_of(const Roster& roster, const Plan& plan,
                                           const Piece& piece) {
  return plan.extent(piece).elements() * size_of(dtype_of(roster, piece));
}

/// Why no delta can carry the piece, if any of the parameters that want it takes none.
[[nodiscard]] std::optional<DenseCause> dense_cause_of(const Roster& roster, const Plan& plan,
                                                       const Piece& piece);

/// The set of ranks that hold a piece, or nothing if only one rank does.
[[nodiscard]] std::optional<ReplicaSet> replicas_of(const Roster& roster, const Plan& plan,
                                                    const Piece& piece);

/// A hash that differs between plans that move different bytes, or move them in a different order.
[[nodiscard]] std::uint64_t digest_of(const Roster& roster, const Plan& plan);

/// Throws PlanError, with names, if a wanted element has no source, an engine lacks an offered one,
/// a partial write needs a layout that is not invertible, or the update would write nothing.
/// Buckets are sized for NCCL only if `options` names it, so resolve an automatic transport first.
[[nodiscard]] Plan make_plan(const Roster& roster, const Options& options,
                             const Subset& subset = std::nullopt, const Limits& limits = {});

}  // namespace weightcast::plan
