#include "sender/snapshot.hpp"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "base/mix.hpp"
#include "base/text.hpp"

namespace weightcast::sender {

Snapshot::Snapshot(Probes probes, Scanner& scanner, const Source& source, int rank)
    : probes_(std::move(probes)), scanner_(scanner), source_(source), rank_(rank) {
  scanner_.begin(probes_->size());
}

void Snapshot::launch(std::size_t end, const Progress& progress) {
  const std::span rest = std::span(*probes_).subspan(launched_);
  const auto last = std::ranges::partition_point(
      rest, [&](const plan::Probe& probe) { return probe.copy.entry < end; });
  scanner_.launch({rest.begin(), last}, progress);
  launched_ += last - rest.begin();
}

void Snapshot::settle(const device::Await& await) {
  if (digests_.size() == launched_) {
    return;
  }
  const std::vector<kernels::Scan> scans = scanner_.settle(await);
  const std::span probes = std::span(*probes_).subspan(digests_.size(), scans.size());
  check_committed(probes, scans);
  scanner_.judge(probes, scans);
  std::ranges::transform(scans, std::back_inserter(digests_), &kernels::Scan::digest);
}

commit::Comparisons Snapshot::comparisons(const plan::Roster& roster) const {
  std::map<std::pair<plan::ReplicaSet, std::string_view>, std::uint64_t> replicas;
  std::map<plan::Index, std::uint64_t> ties;
  for (std::size_t i = 0; i < probes_->size(); ++i) {
    const plan::Probe& probe = (*probes_)[i];
    if (probe.replica_key != 0) {
      // A replica set has one digest, until it has diverged. Then each tensor has its own.
      const std::string_view name = source_.part(probe.copy.entry).tensor.name;
      replicas[{probe.replicas, probe.is_pinned ? name : ""}] += probe.replica_key * digests_.at(i);
    }
    if (probe.tie) {
      ties[*probe.tie] += probe.tie_key * digests_.at(i);
    }
  }

  commit::Comparisons comparisons;
  for (const auto& [key, digest] : replicas) {
    comparisons.replicas.push_back({key.first, std::string(key.second), digest});
  }
  for (const auto& [index, digest] : ties) {
    const plan::Roster::Tie& tie = roster.ties()[index];
    comparisons.ties.push_back(
        {tie.rank, text(tie.ends[0].name, " and ", tie.ends[1].name), digest});
  }
  return comparisons;
}

std::uint64_t Snapshot::digest_of(const plan::Omission& omission) const {
  std::uint64_t digest = 0;
  for (std::size_t i = 0; i < probes_->size(); ++i) {
    if (omission.watches((*probes_)[i])) {
      digest = mix(digest + digests_.at(i) + 1);
    }
  }
  return digest;
}

void Snapshot::confirm_packed(std::uint64_t packed, const device::Await& await,
                              const Progress& progress) {
  std::uint64_t expected = 0;
  for (std::size_t i = 0; i < probes_->size(); ++i) {
    expected += (*probes_)[i].packed_key * digests_.at(i);
  }
  if (packed == expected) {
    return;
  }
  if (!source_.streams()) {
    confirm_unchanged(/*only_quantised=*/false, await, progress);  // names the tensors
  }
  throw changed("its weights");
}

void Snapshot::confirm_unchanged(bool only_quantised, const device::Await& await,
                                 const Progress& progress) {
  std::vector<plan::Probe> again;
  std::vector<std::uint64_t> before;
  for (std::size_t i = 0; i < probes_->size(); ++i) {
    if (!only_quantised || (*probes_)[i].is_quantised) {
      again.push_back((*probes_)[i]);
      before.push_back(digests_.at(i));
    }
  }
  scanner_.begin(again.size());
  scanner_.launch(again, progress);
  const std::vector<kernels::Scan> scans = scanner_.settle(await);
  std::vector<std::string> names;
  for (std::size_t i = 0; i < again.size(); ++i) {
    const std::string& name = source_.part(again[i].copy.entry).tensor.name;
    if (scans[i].digest != before[i] && (names.empty() || names.back() != name)) {
      names.push_back(name);
    }
  }
  if (!names.empty()) {
    throw changed(abridged(names, 4));
  }
}

void Snapshot::check_committed(std::span<const plan::Probe> probes,
                               std::span<const kernels::Scan> scans) const {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < probes.size(); ++i) {
    if (probes[i].committed && probes[i].committed != scans[i].digest) {
      names.push_back(source_.part(probes[i].copy.entry).tensor.name);
    }
  }
  if (!names.empty()) {
    names.erase(std::ranges::unique(names).begin(), names.end());
    throw WeightsError(rank_,
                       text("rank ", rank_, " of the trainer has changed ", abridged(names, 4),
                            " since the version that the engines hold; call catch_up() ",
                            "before the optimiser steps, or send a full update"));
  }
}

WeightsError Snapshot::changed(const std::string& what) const {
  return {rank_, text("rank ", rank_, " of the trainer changed ", what,
                      " while the update was reading them; after update_async(), step only once "
                      "wait_source_free() has returned, and update again")};
}

}  // namespace weightcast::sender
