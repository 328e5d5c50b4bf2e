#include "plan/plan.hpp"

#include "base/options.hpp"
#include "plan/stages.hpp"

namespace weightcast::plan {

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
