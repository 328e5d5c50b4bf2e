#include "membership/admission.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "base/option_names.hpp"
#include "base/text.hpp"
#include "membership/manifests.hpp"
#include "membership/member_list.hpp"
#include "membership/seating.hpp"
#include "membership/topology.hpp"
#include "plan/plan.hpp"

namespace weightcast::membership {
namespace {

void remove_namesake(View& job, const View& engine) {
  const auto& [first, newcomer] = *engine.members.begin();
  const std::optional<int> namesake = job.find_engine(newcomer.engine_number);
  if (!namesake) {
    return;
  }
  const int number = newcomer.engine_number.value();
  const std::vector<int> ranks = job.ranks_of(*namesake);
  if (std::ranges::any_of(ranks, [&](int rank) { return job.trains(rank); })) {
    throw PlanError(text("engine ", number, " is in the trainer's ranks; use another number"));
  }
  if (has_precedence(*namesake, job.members.at(*namesake), first, newcomer)) {
    throw PlanError(text(job.name(*namesake), " has joined as engine ", number, " in its place"));
  }
  job.remove(ranks);
}

}  // namespace

void Admission::settle(View& first) const {
  const int engines = first.count_engines();
  if (engines == 0) {
    throw PlanError("no rank is in an engine; give at least one Broadcaster a Rollout");
  }
  if (engines < options_.min_engines) {
    throw PlanError(text("min_engines is ", options_.min_engines.value_or(0),
                         ", but the job starts with only ", engines, "; lower it"));
  }
  first.transport = choose_transport(first.members, options_, host_transport_);
  const auto has_gpu = [](const auto& it) { return !it.second.gpu.empty(); };
  if (options_.transport == Transport::automatic && first.transport == host_transport_ &&
      std::ranges::any_of(first.members, has_gpu)) {
    log::warn(text("weights go over ", name_of(first.transport), ", via the host, because ",
                   obstacle_to_nccl(first.members, options_).value(), ", and ",
                   obstacle_to_ucx(first.members).value()));
  }
}

void Admission::check(View job, const View& engine) {
  std::multiset<ManifestId> manifests;
  for (const auto& [rank, member] : engine.members) {
    if (!member.wants || member.engine_number != member.seat.engine) {
      throw PlanError("the ranks of a late engine must keep the number that they joined with");
    }
    manifests.insert(*member.wants);
  }
  remove_namesake(job, engine);
  for (auto& [rank, member] : job.members) {
    member.wants.reset();  // the other engines have been planned for
  }
  job.merge(engine);

  if (options_.transport == Transport::automatic && job.transport == Transport::nccl) {
    if (const std::optional<std::string> obstacle = obstacle_to_nccl(job.members, options_)) {
      throw PlanError(text("the job runs on NCCL, but ", *obstacle));
    }
  } else if (reason_to_leave_ucx(job)) {
    job.transport = host_transport_;
  }
  Options options = options_;
  options.transport = job.transport;
  options.transport = choose_transport(job.members, options, host_transport_);
  std::unique_lock lock(mutex_);
  if (!planned_.contains(manifests)) {
    lock.unlock();
    std::ignore = make_plan(make_roster(job, options), options);
    lock.lock();
    planned_.insert(std::move(manifests));
  }
}

void Admission::admit(MemberList& members, const View& engine) const {
  members.admit(engine);
  if (const std::optional<std::string> reason = reason_to_leave_ucx(members.view())) {
    log::warn(text("weights now go over ", name_of(host_transport_), ", via the host, because ",
                   *reason));
    members.switch_to(host_transport_);
  }
}

std::optional<std::string> Admission::reason_to_leave_ucx(const View& job) const {
  const bool was_chosen =
      job.transport == Transport::ucx && options_.transport == Transport::automatic;
  return was_chosen ? obstacle_to_ucx(job.members) : std::nullopt;
}

}  // namespace weightcast::membership
