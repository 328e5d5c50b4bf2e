// The stages of `make_plan`, in order. Each fills in more of the plan.
#pragma once

#include <vector>

#include "plan/plan.hpp"

namespace weightcast::plan {

/// Loads that are alike in wave and route: [first_load, end_load) of `Plan::loads`.
struct Flow {
  Index wave;
  Index route;
  Index first_load;
  Index end_load;
};

/// Fills in the pieces and the writes, and checks coverage.
void find_pieces(const Roster& roster, const Subset& subset, Plan& plan);

/// Gives each piece a wave, such that no wave opens more than `max_open_bytes` on any rank, unless
/// it opens just one parameter there.
void form_waves(const Roster& roster, std::int64_t max_open_bytes, Plan& plan);

/// Takes the place of `form_waves` where streams dictate the order: a wave is the next
/// `max_open_bytes` of them, or their next item. Says whether there is any stream.
bool follow_streams(const Roster& roster, std::int64_t max_open_bytes, Plan& plan);

/// Cuts the pieces into loads and routes them. The flows come in the order of their waves.
[[nodiscard]] std::vector<Flow> fill_buckets(const Roster& roster, const Options& options,
                                             Plan& plan);

/// The routes that together bring a load from any of `holders` to all of `wanters`. Both are
/// sorted.
[[nodiscard]] std::vector<Route> find_routes(const std::vector<int>& holders,
                                             const std::vector<int>& wanters, const Roster& roster,
                                             Schedule schedule);

/// Gives each load of each flow a source and a round.
void schedule_rounds(const Roster& roster, const std::vector<Flow>& flows, int ring_slots,
                     Plan& plan);

}  // namespace weightcast::plan
