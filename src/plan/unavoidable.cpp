#include "plan/unavoidable.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

using Groups = std::vector<Index>;

void list_groups(std::span<const ShardRef> refs, Groups& groups) {
  groups.clear();
  std::ranges::transform(refs, std::back_inserter(groups), &ShardRef::group);
}

std::set<int> nodes_of(const Roster& roster, const Groups& groups) {
  std::set<int> nodes;
  for (const Index group : groups) {
    for (const int rank : roster.groups()[group].ranks) {
      nodes.insert(roster.nodes()[rank]);
    }
  }
  return nodes;
}

}  // namespace

std::vector<std::int64_t> count_unavoidable(const Roster& roster) {
  // The pieces are found afresh, because a finished plan's waves may send a piece twice.
  Plan cut;
  find_pieces(roster, std::nullopt, {}, cut);

  std::map<std::pair<Groups, Groups>, std::int64_t> bytes_by_ends;
  std::pair<Groups, Groups> ends;
  for (const Piece& piece : cut.pieces) {
    list_groups(cut.offers(piece), ends.first);
    list_groups(cut.wants(piece), ends.second);
    bytes_by_ends[ends] += bytes_of(roster, cut, piece);
  }

  std::vector<std::int64_t> in(std::ranges::max(roster.nodes()) + 1);
  std::vector<std::int64_t> out(in.size());
  for (const auto& [groups, bytes] : bytes_by_ends) {
    const std::set<int> holders = nodes_of(roster, groups.first);
    std::set<int> lacking = nodes_of(roster, groups.second);
    std::erase_if(lacking, [&](int node) { return holders.contains(node); });
    for (const int node : lacking) {
      in[node] += bytes;
    }
    for (const int node : holders) {
      out[node] += lacking.empty() ? 0 : bytes / std::ssize(holders);
    }
  }
  std::ranges::transform(in, out, in.begin(), std::ranges::max);
  return in;
}

}  // namespace weightcast::plan
