#include "plan/untrained.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::plan {
namespace {

/// For each tensor, whether it trains, or must travel with one that does. That is so within a
/// parameter that cannot be written in part, and among tensors that share a global scale.
std::vector<bool> find_sent(const Roster& roster) {
  std::vector<std::vector<Index>> inseparable(roster.parameters().size());
  std::vector<Index> pending;
  for (Index index = 0; index < roster.tensors().size(); ++index) {
    const Roster::Tensor& tensor = roster.tensors()[index];
    for (const ShardRef& want : tensor.wants) {
      if (!roster.parameters()[want.parameter].invertible) {
        inseparable[want.parameter].push_back(index);
      }
    }
    if (!tensor.untrained) {
      pending.push_back(index);
    }
  }

  std::vector<bool> is_sent(roster.tensors().size());
  while (!pending.empty()) {
    const Index index = pending.back();
    pending.pop_back();
    if (is_sent[index]) {
      continue;
    }
    is_sent[index] = true;
    for (const ShardRef& want : roster.tensors()[index].wants) {
      std::ranges::copy(std::exchange(inseparable[want.parameter], {}),
                        std::back_inserter(pending));
    }
    for (const Index feed : roster.tensors()[index].feeds) {
      std::ranges::transform(roster.partners(roster.feeds()[feed]), std::back_inserter(pending),
                             &Roster::Feed::tensor);
    }
  }
  return is_sent;
}

}  // namespace

void Omission::add_probes(const RankSchedule& full, RankSchedule& partial) const {
  std::vector<Probe> probes = *partial.probes;
  for (const Probe& probe : *full.probes) {
    if (watches(probe)) {
      probes.push_back({probe.copy, probe.kept, probe.narrowed_by, probe.must_be_finite});
    }
  }
  std::ranges::stable_sort(probes, {}, [](const Probe& it) { return it.copy.entry; });
  partial.probes = std::make_shared<const std::vector<Probe>>(std::move(probes));
}

std::optional<Omission> find_omission(const Roster& roster, int rank) {
  if (std::ranges::none_of(roster.tensors(), &Roster::Tensor::untrained) ||
      std::ranges::any_of(roster.groups(), [](const auto& it) { return !it.stream.empty(); })) {
    return std::nullopt;
  }
  const std::vector<bool> is_sent = find_sent(roster);
  const std::optional<Index> group = roster.group_of(Side::trainer, rank);
  std::vector<std::string> sent;
  std::vector<bool> is_omitted(group ? roster.groups()[*group].entries : 0);
  bool sends_any = false;
  bool omits_any = false;
  for (Index index = 0; index < roster.tensors().size(); ++index) {
    const Roster::Tensor& tensor = roster.tensors()[index];
    if (tensor.wants.empty()) {
      continue;
    }
    if (is_sent[index]) {
      sent.push_back(tensor.spec.name);
      sends_any |= tensor.spec.shape.elements() > 0;
      continue;
    }
    omits_any = true;
    for (const ShardRef& offer : tensor.offers) {
      if (offer.group == group) {
        is_omitted[offer.entry] = true;
      }
    }
  }
  if (!sends_any || !omits_any) {
    return std::nullopt;
  }
  return Omission{std::move(sent), std::move(is_omitted)};
}

}  // namespace weightcast::plan
