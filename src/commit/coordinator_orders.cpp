// The part of the coordinator that says who has a part in each phase, and with which task.
#include <algorithm>

#include "commit/coordinator.hpp"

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

template <typename Key>
std::map<Key, std::vector<int>> group_by(const std::vector<int>& ranks, const auto& key_of) {
  std::map<Key, std::vector<int>> groups;
  for (const int rank : ranks) {
    groups[key_of(rank)].push_back(rank);
  }
  return groups;
}

}  // namespace

bool Coordinator::is_worker(const membership::Member& member) const {
  return course_.has(Phase::prepare_workers) && !member.is_trainer() && member.engine_number &&
         rules_.servers.contains(*member.engine_number);
}

bool Coordinator::is_engaged(int rank) const {
  const membership::Member& member = view().members.at(rank);
  return request_.is_among_trainers() ? member.is_trainer()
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
    case Phase::pause_servers:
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
  const auto member = [&](int rank) -> const membership::Member& {
    return view().members.at(rank);
  };
  if (phase_ == Phase::prepare || phase_ == Phase::prepare_workers) {
    const auto is_behind = [&](int rank) {
      return !confirmed_.contains(rank) || confirmed_[rank] != view().epoch;
    };
    for (auto& [needs_view, some] : group_by<bool>(ranks, is_behind)) {
      const bool is_wanted = needs_view && request_.kind != CallKind::gather;
      const Prepare prepare{request_, rules_.is_traced, is_wanted ? pack_view(view()) : Bytes()};
      order(std::move(some), phase_ == Phase::prepare ? Task(prepare) : PrepareWorkers{prepare});
    }
  } else if (phase_ == Phase::connect) {
    Bytes unique_id;
    std::map<std::string, std::map<int, Bytes>> addresses;
    for_each_reply<Exchanged>(answers_, [&](int rank, const Exchanged& reply) {
      unique_id = rank == rules_.coordinator ? reply.unique_id : unique_id;
      if (!reply.address.empty()) {
        addresses[member(rank).host][rank] = reply.address;
      }
    });
    for (auto& [host, some] :
         group_by<std::string>(ranks, [&](int rank) { return member(rank).host; })) {
      order(std::move(some), Connect{unique_id, addresses[host]});
    }
  } else if (phase_ == Phase::pause) {
    std::map<std::optional<int>, std::uint64_t> highest;  // in each engine
    for_each_reply<Held>(answers_, [&](int rank, const Held& reply) {
      highest[member(rank).engine] = std::max(highest[member(rank).engine], reply.steps);
    });
    for (auto& [steps, some] :
         group_by<std::uint64_t>(ranks, [&](int rank) { return highest[member(rank).engine]; })) {
      order(std::move(some), Pause{steps});
    }
  } else if (phase_ == Phase::transfer) {
    for (auto& [key, some] :
         group_by<int>(ranks, [&](int rank) { return delta_sizes_.empty() ? 0 : rank; })) {
      order(std::move(some), Transfer{may_start_over_, delta_sizes_.lengths_for(key)});
    }
  } else if (phase_ == Phase::compare) {
    Compare compare;
    for_each_reply<Prepared>(
        prepared_, [&](int rank, const Prepared& reply) { compare.digests[rank] = reply.result; });
    order(ranks, std::move(compare));
  } else if (phase_ == Phase::recover_servers) {
    order(ranks, RecoverServers{is_written_, server_weights_ != Weights::torn});
  } else {
    order(ranks, plain_task(phase_));
  }
}

void Coordinator::order(std::vector<int> ranks, Task task) {
  Order order{stamp_, std::move(task)};
  if (request_.kind == CallKind::update) {
    order.next = course_.after(phase_).value_or(phase_);
  }
  outbox_.push_back({std::move(ranks), std::move(order)});
}

}  // namespace weightcast::commit
