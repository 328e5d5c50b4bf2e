#include "commit/simulation/blame.hpp"

namespace weightcast::commit::simulation {

void Blame::add(const Rank& rank, bool survivable) {
  ++faults;
  ranks.insert(rank.id());
  if (rank.seat.engine) {
    engine_numbers.insert(*rank.seat.engine);
  }
  are_all_survivable &= survivable;
}

void Blame::judge(const Cluster& cluster, const Request& request, const Outcome& outcome,
                  Coverage& coverage) const {
  const JobShape& shape = cluster.env.shape;
  // A coordinator that is cut off cannot tell that from the silence of the others. It spares them
  // if they all fall silent together, unless it has an engine of its own to go on with,
  // or a server reports the failure first.
  if (was_coordinator_cut && (shape.colocated || shape.servers > 0 || faults > 1)) {
    return;
  }
  int unharmed = 0;
  for (const Rank& rank : cluster.ranks) {
    if (rank.seat.rank == 0 && cluster.referee.is_initial(rank.id()) &&
        (rank.seat.engine ? !engine_numbers.contains(*rank.seat.engine) : shape.colocated)) {
      require(cluster.referee.view().has(rank.id()), "engine ", rank.id(),
              " was dropped for no fault of its own");
      ++unharmed;
    }
  }
  // Both need a whole version, and a catch-up needs the trainer to hold it still.
  const bool may_be_refused = request.kind == CallKind::resume_servers || request.is_catch_up;
  if (request.is_catch_up && !outcome.fault) {
    coverage.count("caught an engine up", !outcome.stats.joined.empty());
  }
  if (are_all_survivable && !may_be_refused && unharmed >= shape.min_engines.value_or(1)) {
    require(!outcome.fault, "only engines that it can do without failed, yet so did the attempt");
    coverage.count("finished without an engine", !outcome.stats.dropped.empty());
  }
  if (outcome.fault && outcome.fault->kind == Fault::Kind::lost && !was_coordinator_cut) {
    require(outcome.fault->rank == 0 || ranks.contains(outcome.fault->rank), "rank ",
            outcome.fault->rank, " is blamed for another's fault");
  }
}

}  // namespace weightcast::commit::simulation
