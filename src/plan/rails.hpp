// Numbers the GPUs of each node. The GPUs with one number, and their NICs, make up a rail.
#pragma once

#include <vector>

#include "plan/roster.hpp"

namespace weightcast::plan {

/// This assumes that a node's ranks are on its GPUs in ascending order, and that local peers share
/// a GPU. If that is wrong, a plan is still correct, but spreads its load less evenly.
class Rails {
 public:
  explicit Rails(const Roster& roster);

  [[nodiscard]] int node_of(int rank) const { return nodes_[rank]; }
  [[nodiscard]] int gpu_of(int rank) const { return gpus_[rank]; }
  /// One rank for each of the node's GPUs.
  [[nodiscard]] const std::vector<int>& ranks_on(int node) const { return ranks_[node]; }

  /// The rank whose NIC carries a send to another node under NCCL's PXN. That is the one on the
  /// receiver's rail, or the sender if its node has none (`ncclTopoGetNetDev` in NCCL 2.28.9).
  [[nodiscard]] int proxy(int from, int to) const {
    const std::vector<int>& beside = ranks_[nodes_[from]];
    return gpus_[to] < std::ssize(beside) ? beside[gpus_[to]] : from;
  }

 private:
  std::vector<int> nodes_;
  std::vector<int> gpus_;
  std::vector<std::vector<int>> ranks_;
};

}  // namespace weightcast::plan
