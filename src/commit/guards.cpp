#include "commit/guards.hpp"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "base/text.hpp"

namespace weightcast::commit {

std::optional<Diagnosis> find_other_plan(const Answers& answers, const Team& team,
                                         int coordinator) {
  Diagnosis diagnosis;
  std::vector<std::string> names;
  for (const auto& [rank, answer] : answers) {
    if (answer.plan != answers.at(coordinator).plan) {
      diagnosis.culprits.push_back(rank);
      names.push_back(team.name(rank));
    }
  }
  if (names.empty()) {
    return std::nullopt;
  }
  diagnosis.fault = {Fault::Kind::plan, diagnosis.culprits.front(),
                     text(abridged(names), " made another plan than ", team.name(coordinator),
                          "; install one build of weightcast everywhere")};
  return diagnosis;
}

std::optional<Diagnosis> find_mixed_bases(const Answers& answers, const Team& team) {
  std::optional<int> first;
  std::vector<Version> common;
  for (const auto& [rank, answer] : answers) {
    const std::vector<Version>& held = answer.bases;
    if (held.empty()) {
      continue;
    }
    if (!first) {
      first = rank;
      common = held;
    }
    const Version theirs = common.front();
    std::erase_if(common, [&](Version it) { return std::ranges::count(held, it) == 0; });
    if (common.empty()) {
      return Diagnosis{
          {Fault::Kind::plan, rank,
           text(team.name(*first), " holds version ", theirs, " but ", team.name(rank),
                " holds version ", held.front(),
                ", and a partial update would leave them different; send a full one")}};
    }
  }
  return std::nullopt;
}

std::optional<Diagnosis> find_broken_ties(const Answers& answers, const Team& team) {
  std::map<std::pair<int, std::string_view>, std::uint64_t> sums;
  for (const auto& [rank, answer] : answers) {
    for (const TieDigest& tie : answer.comparisons.ties) {
      sums[{tie.rank, tie.tensors}] += tie.digest;
    }
  }
  std::erase_if(sums, [](const auto& it) { return it.second == 0; });
  if (sums.empty()) {
    return std::nullopt;
  }
  const int rank = sums.begin()->first.first;
  std::vector<std::string> pairs;
  for (const auto& [tie, sum] : sums) {
    if (tie.first == rank) {
      pairs.emplace_back(tie.second);
    }
  }
  return Diagnosis{{Fault::Kind::weights, rank,
                    text(team.name(rank), " keeps ", abridged(pairs, 3),
                         " in the same memory, but the trainer's values differ; tie them in the "
                         "trainer too, or give each its own memory in the engine")},
                   {rank}};
}

Divergence find_divergence(const Answers& answers) {
  Divergence divergence;
  std::map<std::pair<ReplicaSet, std::string_view>, std::pair<int, std::uint64_t>> firsts;
  std::set<std::string_view> tensors;
  for (const auto& [rank, answer] : answers) {
    for (const ReplicaDigest& replica : answer.comparisons.replicas) {
      const auto [first_rank, digest] =
          firsts.try_emplace({replica.set, replica.tensor}, rank, replica.digest).first->second;
      if (digest == replica.digest) {
        continue;
      }
      if (!replica.tensor.empty()) {
        tensors.insert(replica.tensor);
      } else if (divergence.unpinned.insert(replica.set).second) {
        divergence.ranks = {first_rank, rank};
      }
    }
  }
  divergence.tensors.assign(tensors.begin(), tensors.end());
  return divergence;
}

}  // namespace weightcast::commit
