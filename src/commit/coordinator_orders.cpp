// The part of the coordinator that says who has a part in each phase, and with which task.
#include <algorithm>

#include "commit/coordinator.hpp"
#include "membership/compression.hpp"

namespace weightcast::commit {
namespace {

/// The task of a phase whose order has no content.
template <std::size_t kIndex = 0>
Task plain_task(Phase phase) {
  if constexpr (kIndex + 1 < std::variant_size_v<Task>) {
    if (static_cast<std::size_t>(phase) != kIndex) {
      return plain_task<kIndex + 1>(phase);
    }
  }
  return Task(std::in_place_index<kIndex>);
}

/// Each task, with the ranks that get it in one message.
using Assignments = std::vector<membership::Outgoing<Task>>;

/// Groups the ranks by `key_of(rank)`, and gives each group `task_of(key)`.
Assignments assign(const std::vector<int>& ranks, const auto& key_of, const auto& task_of) {
  std::map<decltype(key_of(0)), std::vector<int>> groups;
  for (const int rank : ranks) {
    groups[key_of(rank)].push_back(rank);
  }
  Assignments assignments;
  for (auto& [key, group] : groups) {
    assignments.push_back({std::move(group), task_of(key)});
  }
  return assignments;
}

/// Each rank gets the coordinator's unique id, the addresses of its local peers on its own host,
/// and the transport's addresses of all ranks.
Assignments assign_connect(const std::vector<int>& ranks, const Answers& exchanged,
                           const View& view, int coordinator) {
  const auto host_of = [&](int rank) { return view.members.at(rank).host; };
  Bytes unique_id;
  std::map<std::string, std::map<int, Bytes>> addresses;
  std::map<int, Bytes> on_transport;
  for_each_reply<Exchanged>(exchanged, [&](int rank, const Exchanged& reply) {
    if (rank == coordinator) {
      unique_id = reply.unique_id;
    }
    if (!reply.address.empty()) {
      addresses[host_of(rank)][rank] = reply.address;
    }
    if (!reply.transport_address.empty()) {
      on_transport[rank] = reply.transport_address;
    }
  });
  const Bytes packed = on_transport.empty() ? Bytes() : membership::compress(encode(on_transport));
  return assign(ranks, host_of, [&](const std::string& host) {
    return Connect{unique_id, addresses[host], packed};
  });
}

/// Each rank runs on to the highest count of steps in its engine.
Assignments assign_pause(const std::vector<int>& ranks, const Answers& held, const View& view) {
  std::map<std::optional<int>, std::uint64_t> highest;
  for_each_reply<Held>(held, [&](int rank, const Held& reply) {
    std::uint64_t& steps = highest[view.members.at(rank).engine];
    steps = std::max(steps, reply.steps);
  });
  return assign(
      ranks, [&](int rank) { return highest[view.members.at(rank).engine]; },
      [](std::uint64_t steps) { return Pause{steps}; });
}

/// In a dense update, all ranks get the same task.
Assignments assign_transfer(const std::vector<int>& ranks, const DeltaSizeTable& sizes,
                            bool may_start_over) {
  return assign(
      ranks, [&](int rank) { return sizes.empty() ? 0 : rank; },
      [&](int rank) { return Transfer{may_start_over, sizes.lengths_for(rank)}; });
}

Compare collect_digests(const Answers& prepared) {
  Compare compare;
  for_each_reply<Prepared>(
      prepared, [&](int rank, const Prepared& reply) { compare.digests[rank] = reply.result; });
  return compare;
}

}  // namespace

bool Coordinator::is_worker(const membership::Member& member) const {
  return course_.has(Phase::prepare_workers) && !member.is_trainer() && member.engine_number &&
         servers_.contains(*member.engine_number);
}

bool Coordinator::is_engaged(int rank) const {
  const membership::Member& member = view().members.at(rank);
  return request_.is_among_trainers() || course_.is_moot
             ? member.is_trainer()
             : are_workers_engaged_ || !is_worker(member);
}

bool Coordinator::is_needed(int rank) const {
  return is_engaged(rank) && (!request_.workers || rank < *request_.workers);
}

bool Coordinator::has_part(int rank, Phase phase) const {
  const membership::Member& member = view().members.at(rank);
  switch (phase) {
    case Phase::prepare:
      return is_engaged(rank) && !is_worker(member);
    case Phase::read:
      return member.is_trainer();
    case Phase::prepare_workers:
      return is_worker(member) || rank == rules_.coordinator;
    case Phase::pause:
      return member.engine.has_value();
    case Phase::pause_servers:  // a staged transfer is over, so the trainer's ranks free their
                                // source
      return rules_.mode == Mode::staged ? member.is_trainer() : rank == rules_.coordinator;
    case Phase::compare:
    case Phase::finish_servers:
    case Phase::resume_servers:
    case Phase::recover_servers:
      return rank == rules_.coordinator;
    default:
      return true;
  }
}

std::vector<int> Coordinator::ranks_where(const std::function<bool(int)>& condition) const {
  std::vector<int> ranks = view().ranks();
  std::erase_if(ranks, [&](int rank) { return !condition(rank); });
  return ranks;
}

void Coordinator::give_orders(const std::vector<int>& ranks) {
  // No plan can be made for a view without engines, and the next engine begins another epoch.
  const bool is_plannable = request_.kind != CallKind::gather && view().count_engines() > 0;
  const auto needs_view = [&](int rank) {
    return is_plannable && (!confirmed_.contains(rank) || confirmed_[rank] != view().epoch);
  };
  const auto prepare_task = [&](bool has_view) {
    const Prepare prepare{request_, rules_.is_traced, has_view ? pack_view(view()) : Bytes(),
                          sends_untrained_, course_.is_moot};
    return phase_ == Phase::prepare ? Task(prepare) : PrepareWorkers{prepare};
  };
  const auto assign_tasks = [&]() -> Assignments {
    switch (phase_) {
      case Phase::prepare:
      case Phase::prepare_workers:
        return assign(ranks, needs_view, prepare_task);
      case Phase::connect:
        return assign_connect(ranks, answers_, view(), rules_.coordinator);
      case Phase::pause:
        return assign_pause(ranks, answers_, view());
      case Phase::transfer:
        return assign_transfer(ranks, delta_sizes_, may_start_over_);
      case Phase::compare:
        return {{ranks, collect_digests(prepared_)}};
      case Phase::recover_servers:
        return {{ranks, RecoverServers{is_written_, !is_written_ && weights_ != Weights::torn}}};
      default:
        return {{ranks, plain_task(phase_)}};
    }
  };
  const std::optional<Phase> next = request_.kind == CallKind::update
                                        ? std::optional(course_.after(phase_).value_or(phase_))
                                        : std::nullopt;
  for (auto& [to, task] : assign_tasks()) {
    outbox_.push_back({std::move(to), Order{stamp_, std::move(task), next}});
  }
}

}  // namespace weightcast::commit
