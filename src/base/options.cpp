#include "base/options.hpp"

#include "base/limits.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

constexpr double kLeastSeconds = 0.001;
constexpr int kMostSeconds = 30 * 24 * 3600;

void check_range(const char* option, auto value, auto least, auto most, const char* unit) {
  if (value >= least && value <= most) {
    return;
  }
  throw UsageError(
      text("the ", option, " is ", value, ", but must be from ", least, " to ", most, " ", unit));
}

}  // namespace

void check_options(const Options& options) {
  constexpr std::int64_t kPiB = std::int64_t{1} << 50;
  check_range("bucket size", options.bucket_bytes.value_or(kMinBucketBytes), kMinBucketBytes,
              kMaxBucketBytes, "bytes");
  if (options.delta && !options.checksums) {
    throw UsageError(
        "only checksums show that a delta was applied to the right weights; leave checksums on, or "
        "turn delta off");
  }
  check_range("ring size", options.ring_slots, 2, kMaxRingSlots, "slots");
  check_range("limit on open parameters", options.max_open_bytes, 0, kPiB, "bytes");
  check_range("least number of engines", options.min_engines.value_or(1), 1, kMaxRanks, "engines");
  check_range("timeout", options.timeout.count(), kLeastSeconds, kMostSeconds, "seconds");
  check_range("join timeout", options.join_timeout.count(), kLeastSeconds, kMostSeconds, "seconds");
}

void check_join_timeout(Seconds timeout) {
  if (!is_valid_timeout(timeout)) {
    throw UsageError(
        text("join_timeout is ", timeout.count(), " s; it must be from 1 ms to 30 days"));
  }
}

bool is_valid_timeout(Seconds timeout) {
  return timeout.count() >= kLeastSeconds && timeout.count() <= kMostSeconds;
}

}  // namespace weightcast
