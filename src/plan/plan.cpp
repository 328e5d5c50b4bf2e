#include "plan/plan.hpp"

#include <algorithm>
#include <utility>

#include "base/mix.hpp"
#include "base/options.hpp"
#include "plan/stages.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

/// Norms, biases and running statistics are what usually drifts between replicas. Such small
/// tensors get replica sets of their own, so that replicas can still share the sending of the
/// matrices.
constexpr std::int64_t kSmallTensorBytes = std::int64_t{1} << 20;

void check_writes_something(const Roster& roster, const Subset& subset, const Plan& plan) {
  if (!plan.pieces.empty()) {
    return;
  }
  if (subset) {
    throw PlanError(
        "`only` names no tensor that an engine takes, so the old weights would be served under the "
        "new version; name the tensors that have changed");
  }
  if (std::ranges::any_of(roster.groups(), [](const auto& it) { return !it.frozen.empty(); })) {
    throw PlanError(
        "the engines have frozen all of their tensors, so the old weights would be served under "
        "each new version; leave the tensors that train out of `frozen`");
  }
}

}  // namespace

std::optional<DenseCause> dense_cause_of(const Roster& roster, const Plan& plan,
                                         const Piece& piece) {
  for (const ShardRef& want : plan.wants(piece)) {
    if (plan.quantisers[want.group][want.entry] == Quantiser::engine) {
      return DenseCause::quantised;  // the engine keeps none of the floats that arrive
    }
    if (const std::optional<DenseCause> cause = roster.parameters()[want.parameter].dense) {
      return cause;
    }
  }
  return std::nullopt;
}

std::optional<ReplicaSet> replicas_of(const Roster& roster, const Plan& plan, const Piece& piece) {
  ReplicaSet set = roster.tensors()[piece.tensor].spec.bytes() < kSmallTensorBytes ? 1 : 2;
  std::size_t ranks = 0;
  std::optional<Index> last;
  for (const ShardRef& offer : plan.offers(piece)) {
    if (std::exchange(last, offer.group) != offer.group) {
      ranks += roster.groups()[offer.group].ranks.size();
      set = mix(mix(set) + roster.first_rank(offer.group));
    }
  }
  return ranks > 1 ? std::optional(set) : std::nullopt;
}

std::uint64_t digest_of(const Roster& roster, const Plan& plan) {
  std::uint64_t digest = 1;
  const auto add = [&](auto... numbers) {
    ((digest = mix(digest + static_cast<std::uint64_t>(numbers))), ...);
  };
  for (const Piece& piece : plan.pieces) {
    add(piece.tensor, piece.wave, dtype_of(roster, piece));
    std::ranges::for_each(plan.boxes[piece.box].offset, add);
    std::ranges::for_each(plan.extent(piece), add);
    if (piece.quantised) {
      std::ranges::for_each(plan.boxes[piece.quantised->box].offset, add);
    }
  }
  for (const Chunk& chunk : plan.chunks) {
    add(chunk.piece, chunk.first, chunk.count, chunk.offset);
  }
  for (const Route& route : plan.routes) {
    add(route.kind, route.receivers.size());
    std::ranges::for_each(route.receivers, add);
    for (const Route::Reader& reader : route.readers) {
      add(reader.rank, reader.position.value_or(SIZE_MAX));
    }
  }
  for (const Bucket& bucket : plan.buckets) {
    const BucketContents& contents = plan.contents[bucket.contents];
    add(contents.first_chunk, contents.end_chunk, bucket.route, bucket.source, bucket.round);
  }
  return digest;
}

Plan make_plan(const Roster& roster, const Options& options, const Subset& subset,
               const Limits& limits) {
  check_options(options);
  Plan plan;
  find_pieces(roster, subset, limits, plan);
  check_writes_something(roster, subset, plan);
  plan.open_bytes.assign(roster.groups().size(), 0);
  if (!follow_streams(roster, options.max_open_bytes, plan)) {
    form_waves(roster, options.max_open_bytes, plan);
  }
  plan.bucket_bytes =
      options.bucket_bytes ? *options.bucket_bytes : choose_bucket_size(roster, plan, options);
  const std::vector<BucketRange> ranges = fill_buckets(roster, options, limits, plan);
  count_scratch(roster, plan);
  schedule_rounds(roster, ranges, options, plan);
  return plan;
}

}  // namespace weightcast::plan
