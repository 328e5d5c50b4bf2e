#include "sender/committed.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace weightcast::sender {
namespace {

/// Commits happen while engines are paused, so records are merged only once there are this many.
constexpr std::size_t kMostRecords = 16;

}  // namespace

void Committed::record(Version version, const Snapshot& snapshot, bool is_partial) {
  version_ = version;
  std::erase_if(records_,
                [&](const Record& it) { return !is_partial || snapshot.is_of(it.probes); });
  if (records_.size() == kMostRecords) {
    Record merged{std::make_shared<const std::vector<plan::Probe>>(latest_probes()), {}};
    for (const plan::Probe& probe : *merged.probes) {
      merged.digests.push_back(probe.committed.value());
    }
    records_ = {std::move(merged)};
  }
  records_.push_back({snapshot.probes(), snapshot.digests()});
}

Probes Committed::add_probes(const Probes& others) const {
  std::vector<plan::Probe> probes = latest_probes();
  probes.insert(probes.end(), others->begin(), others->end());
  std::ranges::stable_sort(probes, {}, [](const plan::Probe& it) { return it.copy.entry; });
  return std::make_shared<const std::vector<plan::Probe>>(std::move(probes));
}

std::vector<plan::Probe> Committed::latest_probes() const {
  std::vector<plan::Probe> probes;
  std::map<plan::Index, std::size_t> latest;  // the record, by the shard
  for (std::size_t index = records_.size(); index-- > 0;) {
    const Record& record = records_[index];
    for (std::size_t i = 0; i < record.probes->size(); ++i) {
      const plan::Copy& copy = (*record.probes)[i].copy;
      if (latest.try_emplace(copy.entry, index).first->second == index) {
        probes.push_back({.copy = copy, .committed = record.digests.at(i)});
      }
    }
  }
  return probes;
}

}  // namespace weightcast::sender
