#include "plan/rails.hpp"

namespace weightcast::plan {

Rails::Rails(const Roster& roster)
    : nodes_(roster.nodes()), gpus_(nodes_.size()), ranks_(nodes_.size()) {
  // A rank that has left the job keeps its number, but is in no group.
  std::vector<bool> has_gpu(nodes_.size());
  for (const Roster::Group& group : roster.groups()) {
    for (const int rank : group.ranks) {
      has_gpu[roster.sharing().first(rank)] = true;
    }
  }
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (has_gpu[rank]) {
      gpus_[rank] = static_cast<int>(ranks_[nodes_[rank]].size());
      ranks_[nodes_[rank]].push_back(rank);
    }
  }
  for (int rank = 0; rank < roster.size(); ++rank) {
    gpus_[rank] = gpus_[roster.sharing().first(rank)];
  }
}

}  // namespace weightcast::plan
