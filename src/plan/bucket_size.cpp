// Chooses the size of a plan's buckets. Large buckets amortise the launch and latency of each
// message. Small ones fill a relay's pipeline sooner, and keep its links' queues short.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "base/limits.hpp"
#include "base/options.hpp"
#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

constexpr std::int64_t kKiB = 1 << 10;
constexpr std::int64_t kMiB = 1 << 20;

// A round of two buckets takes 170 us with the smallest size at 50 GB/s, and with the largest at
// 400 GB/s. These sizes are calculated, not measured.
constexpr std::int64_t kLeastOnGpus = 4 * kMiB;
constexpr std::int64_t kMostOnGpus = 32 * kMiB;
constexpr std::int64_t kLeastOnHosts = 64 * kKiB;

/// Filling a relay's pipeline may add at most 1 / kFillParts to the busiest rank's transfer.
constexpr std::int64_t kFillParts = 64;
/// Host transports go below their usual size only for a smaller update than this.
constexpr std::int64_t kLargeUpdate = 256 * kMiB;
/// Every rank plans every bucket, and planning this many takes about a second.
constexpr std::int64_t kManyBuckets = std::int64_t{1} << 19;

std::int64_t power_at_least(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(value)));
}

struct Work {
  std::int64_t bytes = 0;    ///< each byte counted once, however many ranks want it
  std::int64_t busiest = 0;  ///< the most that one rank wants
  /// How many ranks the average byte reaches. The longest chains carry only norms and the like.
  std::int64_t chain = 1;
};

Work measure(const Roster& roster, const Plan& plan) {
  Work work;
  std::vector<std::int64_t> wanted(roster.groups().size());
  for (const Piece& piece : plan.pieces) {
    const std::int64_t bytes = bytes_of(roster, plan, piece);
    work.bytes += bytes;
    for (const ShardRef& want : plan.wants(piece)) {
      wanted[want.group] += bytes;
    }
  }
  double delivered = 0;  // may be past the range of an integer
  for (std::size_t group = 0; group < wanted.size(); ++group) {
    work.busiest = std::max(work.busiest, wanted[group]);
    delivered += static_cast<double>(wanted[group]) *
                 static_cast<double>(roster.groups()[group].ranks.size());
  }
  if (work.bytes > 0) {
    work.chain = std::llround(delivered / static_cast<double>(work.bytes));
  }
  return work;
}

struct Bounds {
  std::int64_t least;
  std::int64_t most;
};

/// These sizes are measured.
Bounds bounds_on_hosts(const Roster& roster, const Options& options, const Work& work) {
  const bool has_links =
      std::ranges::adjacent_find(roster.nodes(), std::not_equal_to()) != roster.nodes().end();
  std::int64_t usual = has_links ? 256 * kKiB : 512 * kKiB;
  std::int64_t most = usual;
  if (options.delta) {
    usual = most = 2 * kMiB;  // only a small part of a delta's bucket is sent
  } else if (has_links && work.chain == 1 && options.schedule == Schedule::relay) {
    // Most bytes then cross one link, so there is no relay pipeline to fill. Larger buckets would
    // save few system calls, and the ring would no longer fit the cache. MPI copies every byte
    // through the ring, whereas TCP lets contiguous host tensors skip it.
    most = options.transport == Transport::torch ? kMiB : 512 * kKiB;
  }
  return {std::clamp(power_at_least(work.bytes / (kLargeUpdate / usual)), kLeastOnHosts, usual),
          most};
}

}  // namespace

std::int64_t choose_bucket_size(const Roster& roster, const Plan& plan, const Options& options) {
  const Work work = measure(roster, plan);
  const auto [least, most] = is_gpu_transport(options.transport)
                                 ? Bounds{kLeastOnGpus, kMostOnGpus}
                                 : bounds_on_hosts(roster, options, work);

  // A relaying rank forwards nothing until it has received a complete round.
  const std::int64_t stops = options.schedule == Schedule::relay ? work.chain : 1;
  const std::int64_t prompt =
      work.busiest / (kFillParts * stops * buckets_per_round(options.ring_slots));
  const std::int64_t size = std::clamp(power_at_least(prompt + 1) / 2, least, most);
  return std::min(std::max(size, power_at_least(work.bytes / kManyBuckets)), kMaxBucketBytes);
}

}  // namespace weightcast::plan
