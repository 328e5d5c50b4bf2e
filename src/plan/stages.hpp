// The stages of `make_plan`, in order. Each fills in more of the plan.
#pragma once

#include <algorithm>
#include <vector>

#include "plan/plan.hpp"

namespace weightcast::plan {

/// Buckets with the same wave and route: [first_contents, end_contents) of `Plan::contents`.
struct BucketRange {
  Index wave;
  Index route;
  Index first_contents;
  Index end_contents;
};

/// Leaves `piece` with the wants that `stays` accepts, and returns a piece for the others.
[[nodiscard]] Piece split_wants(Piece& piece, const auto& stays, Plan& plan) {
  const auto wants = std::span(plan.refs).subspan(piece.first_want, piece.end - piece.first_want);
  const auto others = std::ranges::stable_partition(wants, stays);

  std::vector<ShardRef> refs(plan.offers(piece).begin(), plan.offers(piece).end());
  Piece again = piece;
  again.first_offer = static_cast<Index>(plan.refs.size());
  again.first_want = again.first_offer + static_cast<Index>(refs.size());
  again.end = again.first_want + static_cast<Index>(others.size());
  piece.end -= static_cast<Index>(others.size());
  refs.insert(refs.end(), others.begin(), others.end());
  plan.refs.insert(plan.refs.end(), refs.begin(), refs.end());
  return again;
}

/// Fills in the pieces and the writes, and checks coverage.
void find_pieces(const Roster& roster, const Subset& subset, const Limits& limits, Plan& plan);

/// The last step of `find_pieces`: says which side quantises each feed, and has codes and scales
/// sent where the trainer does. A piece that is wanted in several forms travels once in each.
void encode_pieces(const Roster& roster, Plan& plan);

/// Gives each piece a wave, such that no wave opens more than `max_open_bytes` on any rank, unless
/// it opens just one parameter there.
void form_waves(const Roster& roster, std::int64_t max_open_bytes, Plan& plan);

/// Replaces `form_waves` where streams dictate the order: a wave is the streams' next
/// `max_open_bytes`, or their next item. Returns whether any rank streams.
bool follow_streams(const Roster& roster, std::int64_t max_open_bytes, Plan& plan);

/// A power of two that suits the pieces and the transport.
[[nodiscard]] std::int64_t choose_bucket_size(const Roster& roster, const Plan& plan,
                                              const Options& options);

/// Cuts the pieces into buckets and routes them. The ranges come in the order of their waves.
[[nodiscard]] std::vector<BucketRange> fill_buckets(const Roster& roster, const Options& options,
                                                    const Limits& limits, Plan& plan);

/// Adds to `Plan::open_bytes` the scratch memory that trainers need to quantise their buckets.
void count_scratch(const Roster& roster, Plan& plan);

/// The routes that together bring a bucket from any of `holders` to all of `wanters`. Both lists
/// are sorted.
[[nodiscard]] std::vector<Route> find_routes(const std::vector<int>& holders,
                                             const std::vector<int>& wanters, const Roster& roster,
                                             Schedule schedule);

/// A rank holds what it sends in a round and what it receives, so a round needs twice this many
/// slots. The other half of the ring is for packing ahead and unpacking behind.
[[nodiscard]] constexpr int buckets_per_round(int ring_slots) {
  return std::max(1, ring_slots / 4);
}

/// Gives each bucket of each range a source and a round. Between GPUs, it may also give the bucket
/// a rotation of its route, which it adds to the plan's.
void schedule_rounds(const Roster& roster, const std::vector<BucketRange>& ranges,
                     const Options& options, Plan& plan);

}  // namespace weightcast::plan
