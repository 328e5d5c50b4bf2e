#include "runtime/meeting/admission.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::runtime {
namespace {

using Newcomers = std::vector<world::Door::Newcomer>;

std::vector<Newcomers> waiting_engines(Job& job) {
  return job.keeps_door() ? job.world.door()->take_engines() : std::vector<Newcomers>();
}

void turn_away(Job& job, const Newcomers& engine, const std::string& reason) {
  std::vector<int> ranks;
  for (const world::Door::Newcomer& newcomer : engine) {
    ranks.push_back(newcomer.rank);
  }
  job.participant->coordinator()->membership().dismiss(
      ranks, {commit::Fault::Kind::plan, ranks.front(), reason});
}

/// Returns the engine's ranks as members. Throws if the job could not go on with them.
std::map<int, commit::Mate> examine(Job& job, const commit::Team& team,
                                    const std::map<int, Introduction>& engine) {
  const Directory& directory = job.directory;
  const std::optional<int> number = engine.begin()->second.hello.engine;
  const bool is_returning =
      std::ranges::all_of(engine, [](const auto& it) { return it.second.is_returning; });
  commit::Hellos hellos;
  for (const auto& [rank, mate] : team.mates) {
    const bool is_replaced = number && mate.engine_number == number;
    if (is_replaced && mate.is_trainer) {
      throw PlanError(text("engine ", *number, " is in the trainer's ranks; use another number"));
    }
    if (is_replaced && is_returning) {
      throw PlanError(text(team.name(rank), " has joined as engine ", *number, " in its place"));
    }
    if (!is_replaced) {
      hellos[rank] = directory.hellos.at(rank);
    }
  }
  commit::Hellos own;
  std::vector<Replicas> rollouts;
  for (const auto& [rank, introduction] : engine) {
    if (!number || introduction.hello.engine != number) {
      throw PlanError("the ranks of a late engine must keep the number that they joined with");
    }
    hellos[rank] = own[rank] = introduction.hello;
    rollouts.push_back({introduction.manifest, {rank}});
  }

  commit::check_settings(hellos);
  const Transport host_transport = job.world.host_transport();
  if (directory.transport == host_transport) {
    std::ignore = job.world.host_connector(commit::form_team(hellos).ranks());
  } else if (choose_transport(hellos, job.options(), host_transport) != directory.transport) {
    throw PlanError(
        text("the job runs on NCCL, but ", obstacle_to_nccl(hellos, job.options()).value_or("")));
  }
  std::ignore = make_plan(
      make_roster(hellos, directory.trainers, rollouts, job.options(), directory.transport),
      job.options());
  return commit::form_team(own).mates;
}

void admit(Job& job, const Newcomers& newcomers) {
  commit::Membership& membership = job.participant->coordinator()->membership();
  std::map<int, Introduction> engine;
  for (const auto& [rank, introduction] : newcomers) {
    engine[rank] = decode<Introduction>(introduction);
  }
  const std::map<int, commit::Mate> mates = examine(job, membership.team(), engine);
  Bytes record = job.directory.record(engine);
  job.directory.apply(record);
  membership.admit(mates, std::move(record));
}

}  // namespace

void admit_waiting_engines(Job& job) {
  for (const Newcomers& engine : waiting_engines(job)) {
    try {
      admit(job, engine);
    } catch (const Error& error) {
      log::warn(text("the engine of rank ", engine.front().rank, " cannot join: ", error.what()));
      turn_away(job, engine, error.what());
    }
  }
}

void turn_away_waiting_engines(Job& job) {
  for (const Newcomers& engine : waiting_engines(job)) {
    turn_away(job, engine, "the trainer has ended the job");
  }
}

}  // namespace weightcast::runtime
