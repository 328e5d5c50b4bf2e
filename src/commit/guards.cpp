#include "commit/guards.hpp"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "base/text.hpp"

namespace weightcast::commit {
namespace {

const Comparisons& comparisons_in(const Answer& answer) {
  static const Comparisons kNone;
  if (const auto* prepared = std::get_if<Prepared>(&answer.reply)) {
    return prepared->comparisons;
  }
  if (const auto* transferred = std::get_if<Transferred>(&answer.reply)) {
    return transferred->comparisons;
  }
  const auto* read = std::get_if<Comparisons>(&answer.reply);
  return read != nullptr ? *read : kNone;
}

}  // namespace

std::optional<Diagnosis> find_other_plan(const Answers& answers, const View& view,
                                         int coordinator) {
  Diagnosis diagnosis;
  std::vector<std::string> names;
  const auto* own = std::get_if<Prepared>(&answers.at(coordinator).reply);
  for_each_reply<Prepared>(answers, [&](int rank, const Prepared& prepared) {
    if (own != nullptr && prepared.plan != own->plan) {
      diagnosis.culprits.push_back(rank);
      names.push_back(view.name(rank));
    }
  });
  if (names.empty()) {
    return std::nullopt;
  }
  diagnosis.fault = {Fault::Kind::plan, diagnosis.culprits.front(),
                     text(abridged(names), " computed a different plan from ",
                          view.name(coordinator), "; install one build of weightcast everywhere")};
  return diagnosis;
}

std::optional<Diagnosis> find_mixed_bases(const Answers& answers, const View& view) {
  std::optional<int> first;
  std::vector<Version> common;
  for (const auto& [rank, answer] : answers) {
    const auto* prepared = std::get_if<Prepared>(&answer.reply);
    if (prepared == nullptr || prepared->bases.empty()) {
      continue;
    }
    const std::vector<Version>& held = prepared->bases;
    if (!first) {
      first = rank;
      common = held;
    }
    const Version theirs = common.front();
    std::erase_if(common, [&](Version it) { return std::ranges::count(held, it) == 0; });
    if (common.empty()) {
      return Diagnosis{
          {Fault::Kind::plan, rank,
           text(view.name(*first), " holds version ", theirs, " but ", view.name(rank),
                " holds version ", held.front(),
                ", and a partial update would leave them different; send a full one")}};
    }
  }
  return std::nullopt;
}

std::optional<Diagnosis> find_broken_ties(const Answers& answers, const View& view) {
  std::map<std::pair<int, std::string_view>, std::uint64_t> sums;
  for (const auto& [rank, answer] : answers) {
    for (const TieDigest& tie : comparisons_in(answer).ties) {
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
                    text(view.name(rank), " keeps ", abridged(pairs, 3),
                         " in the same memory, but the trainer's values differ; tie them in the "
                         "trainer too, or give each its own memory in the engine")},
                   {rank}};
}

Divergence find_divergence(const Answers& answers) {
  Divergence divergence;
  std::map<std::pair<ReplicaSet, std::string_view>, std::pair<int, std::uint64_t>> firsts;
  std::set<std::string_view> tensors;
  for (const auto& [rank, answer] : answers) {
    for (const ReplicaDigest& replica : comparisons_in(answer).replicas) {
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
