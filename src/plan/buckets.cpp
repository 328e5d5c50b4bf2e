// Packs pieces that travel together into buckets.
#include <algorithm>
#include <map>
#include <tuple>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "plan/stages.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

constexpr std::int64_t kMaxBuckets = std::int64_t{1} << 22;

std::vector<Index> groups_of(std::span<const ShardRef> refs) {
  std::vector<Index> groups;
  for (const ShardRef& ref : refs) {
    if (groups.empty() || groups.back() != ref.group) {  // shard references are sorted by group
      groups.push_back(ref.group);
    }
  }
  return groups;
}

std::vector<int> ranks_of(const Roster& roster, const std::vector<Index>& groups) {
  std::vector<int> ranks;
  for (const Index group : groups) {
    const std::vector<int>& members = roster.groups()[group].ranks;
    ranks.insert(ranks.end(), members.begin(), members.end());
  }
  std::ranges::sort(ranks);
  return ranks;
}

void check_bucket_count(const Roster& roster, const Plan& plan, std::int64_t bucket_bytes) {
  std::int64_t bytes = 0;
  for (const Piece& piece : plan.pieces) {
    bytes += bytes_of(roster, plan, piece);
  }
  if (bytes / bucket_bytes > kMaxBuckets) {
    throw PlanError(text(bytes, " bytes in buckets of ", bucket_bytes, " is past the limit of ",
                         kMaxBuckets, " buckets; raise the bucket size to at least ",
                         (bytes / kMaxBuckets) + 1));
  }
}

/// Appends the contents of buckets that hold `pieces`, which are cut wherever a bucket is full.
void cut_buckets(const Roster& roster, const std::vector<Index>& pieces, std::int64_t bucket_bytes,
                 Plan& plan) {
  std::int64_t offset = bucket_bytes;  // of the next chunk; no bucket is open yet
  for (const Index piece : pieces) {
    const std::int64_t size = size_of(dtype_of(roster, plan.pieces[piece]));
    const std::int64_t elements = plan.extent(plan.pieces[piece]).elements();
    for (std::int64_t first = 0; first < elements;) {
      if (offset + size > bucket_bytes) {
        const auto next_chunk = static_cast<Index>(plan.chunks.size());
        plan.contents.push_back({.first_chunk = next_chunk, .end_chunk = next_chunk});
        offset = 0;
      }
      const std::int64_t count = std::min(elements - first, (bucket_bytes - offset) / size);
      plan.chunks.push_back({piece, first, count, offset});
      BucketContents& contents = plan.contents.back();
      ++contents.end_chunk;
      contents.bytes = offset + (count * size);
      contents.payload += count * size;
      offset = (contents.bytes + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
      first += count;
    }
  }
}

/// The ranks that hold or relay a bucket on this route. A broadcast's receivers count as one.
std::int64_t count_stops(const Route& route) {
  return std::ssize(route.sources) +
         (route.kind == Route::Kind::broadcast ? 1 : std::ssize(route.receivers));
}

}  // namespace

std::vector<BucketRange> fill_buckets(const Roster& roster, const Options& options,
                                      const Limits& limits, Plan& plan) {
  check_bucket_count(roster, plan, plan.bucket_bytes);

  // The holding and the wanting groups, in `group_sets`, and whether only the first holder may
  // send.
  using Ends = std::tuple<Index, Index, bool>;
  Interner<std::vector<Index>> group_sets;
  std::map<std::pair<Index, Ends>, std::vector<Index>> pieces_by_wave_and_ends;
  for (Index index = 0; index < plan.pieces.size(); ++index) {
    const Piece& piece = plan.pieces[index];
    const std::optional<ReplicaSet> replicas = replicas_of(roster, plan, piece);
    const Ends ends{group_sets.intern(groups_of(plan.offers(piece))),
                    group_sets.intern(groups_of(plan.wants(piece))),
                    replicas && roster.is_pinned(*replicas)};
    pieces_by_wave_and_ends[{piece.wave, ends}].push_back(index);
  }

  std::vector<BucketRange> ranges;
  std::int64_t bucket_ranks = 0;
  std::map<Ends, std::vector<Index>> routes_by_ends;
  for (const auto& [key, pieces] : pieces_by_wave_and_ends) {
    const auto& [wave, ends] = key;
    std::vector<Index>& routes = routes_by_ends[ends];
    if (routes.empty()) {
      const auto [holding, wanting, is_pinned] = ends;
      std::vector<int> holders = ranks_of(roster, group_sets[holding]);
      holders.resize(is_pinned ? 1 : holders.size());
      for (Route& route :
           find_routes(holders, ranks_of(roster, group_sets[wanting]), roster, options.schedule)) {
        routes.push_back(static_cast<Index>(plan.routes.size()));
        plan.routes.push_back(std::move(route));
      }
    }
    const auto first_contents = static_cast<Index>(plan.contents.size());
    std::vector<Index> patchable;
    std::vector<Index> dense;
    for (const Index piece : pieces) {
      const bool is_patchable = options.delta && !dense_cause_of(roster, plan, plan.pieces[piece]);
      (is_patchable ? patchable : dense).push_back(piece);
    }
    cut_buckets(roster, patchable, plan.bucket_bytes, plan);
    for (BucketContents& contents : std::span(plan.contents).subspan(first_contents)) {
      contents.patchable = true;
    }
    cut_buckets(roster, dense, plan.bucket_bytes, plan);
    for (const Index route : routes) {
      ranges.push_back({wave, route, first_contents, static_cast<Index>(plan.contents.size())});
      bucket_ranks +=
          (std::ssize(plan.contents) - first_contents) * count_stops(plan.routes[route]);
    }
    if (bucket_ranks > limits.bucket_ranks) {
      throw UsageError(text(
          "buckets of ", plan.bucket_bytes,
          " bytes, times the ranks that hold or relay each, are over the limit of ",
          limits.bucket_ranks, "; raise the bucket size, or use fewer replicas or a smaller dp"));
    }
  }
  return ranges;
}

}  // namespace weightcast::plan
