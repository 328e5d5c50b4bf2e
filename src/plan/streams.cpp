// Sends tensors in the order in which the trainer makes them.
#include <algorithm>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

/// All streams are cut into waves at the same items. Otherwise one rank could wait in a collective
/// for a second rank, while that rank waits for the first one's buckets.
std::vector<Index> cut_streams(const Roster& roster, std::int64_t limit) {
  std::vector<std::int64_t> bytes_by_item;
  for (const Roster::Group& group : roster.groups()) {
    bytes_by_item.resize(std::max(bytes_by_item.size(), group.stream.size()));
    for (std::size_t item = 0; item < group.stream.size(); ++item) {
      bytes_by_item[item] += group.stream[item];
    }
  }
  std::vector<Index> ends;
  std::int64_t held = 0;
  for (Index item = 0; item < bytes_by_item.size(); ++item) {
    if (ends.empty() || (held > 0 && held + bytes_by_item[item] > limit)) {
      ends.emplace_back();
      held = 0;
    }
    held += bytes_by_item[item];
    ends.back() = item + 1;
  }
  return ends;
}

}  // namespace

bool follow_streams(const Roster& roster, std::int64_t max_open_bytes, Plan& plan) {
  plan.stream_ends = cut_streams(roster, max_open_bytes);
  if (plan.stream_ends.empty()) {
    return false;
  }
  const auto wave_of = [&](const ShardRef& offer) {
    const Index item = roster.groups()[offer.group].stream.empty() ? 0 : offer.entry;
    return static_cast<Index>(std::ranges::upper_bound(plan.stream_ends, item) -
                              plan.stream_ends.begin() + 1);
  };
  for (Piece& piece : plan.pieces) {
    // Only the ranks whose streams produce the piece in the earliest wave can send it.
    piece.wave = wave_of(std::ranges::min(plan.offers(piece), {}, wave_of));
    const auto offers = std::span(plan.refs).subspan(piece.first_offer, plan.offers(piece).size());
    const auto in_time = std::ranges::stable_partition(
        offers, [&](const ShardRef& offer) { return wave_of(offer) != piece.wave; });
    piece.first_offer = piece.first_want - static_cast<Index>(in_time.size());
  }
  return true;
}

}  // namespace weightcast::plan
