#include "plan/plan.hpp"

#include "base/text.hpp"
#include "plan/stages.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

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
  constexpr int kMonth = 30 * 24 * 3600;
  check_range("bucket size", options.bucket_bytes.value_or(kMinBucketBytes), kMinBucketBytes,
              kMaxBucketBytes, "bytes");
  if (options.delta && !options.checksums) {
    throw UsageError("only checksums show that a delta met its base; leave them on, or delta off");
  }
  check_range("ring size", options.ring_slots, 2, 256, "slots");
  check_range("limit on open parameters", options.max_open_bytes, 0, kPiB, "bytes");
  check_range("least number of engines", options.min_engines.value_or(1), 1, 1 << 20, "engines");
  check_range("timeout", options.timeout.count(), 0.001, kMonth, "seconds");
  check_range("join timeout", options.join_timeout.count(), 0.001, kMonth, "seconds");
}

Plan make_plan(const Roster& roster, const Options& options, const Subset& subset) {
  check_options(options);
  Plan plan;
  find_pieces(roster, subset, plan);
  plan.open_bytes.assign(roster.groups().size(), 0);
  if (!follow_streams(roster, options.max_open_bytes, plan)) {
    form_waves(roster, options.max_open_bytes, plan);
  }
  plan.bucket_bytes =
      options.bucket_bytes ? *options.bucket_bytes : choose_bucket_size(roster, plan, options);
  const std::vector<Flow> flows = fill_buckets(roster, options, plan);
  count_scratch(roster, plan);
  schedule_rounds(roster, flows, options.ring_slots, plan);
  return plan;
}

}  // namespace weightcast::plan
