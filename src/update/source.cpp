#include "update/source.hpp"

#include "base/name_set.hpp"
#include "layout/views.hpp"
#include "update/user_code.hpp"

namespace weightcast::update {

Source::Source(Trainer trainer, int rank, std::optional<int> gpu)
    : trainer_(std::move(trainer)), rank_(rank), gpu_(gpu) {
  for (const Shard& shard : trainer_.shards) {
    held_.push_back(spec_of(shard.name, shard.view));
    parts_.push_back(part_of(shard));
    check_cast(parts_.back().tensor, held_.back().dtype);
  }
}

plan::Manifest Source::manifest() const {
  const NameSet ignored(trainer_.ignore);
  plan::Manifest manifest;
  for (const Part& part : parts_) {
    manifest.entries.push_back(
        {.tensor = part.tensor, .box = part.box, .exempt = ignored.contains(part.tensor.name)});
  }
  return manifest;
}

void Source::await(Version version) const {
  if (trainer_.source_ready) {
    run_user_code(rank_, [&] { trainer_.source_ready(version); }, "the source_ready hook");
  }
}

void Source::bind(const plan::Itinerary& itinerary) {
  bindings_.assign(held_.size(), std::nullopt);
  for (const plan::Visit& visit : itinerary.visits) {
    for (const plan::Copy& copy : visit.packs) {
      if (!bindings_[copy.entry]) {
        bindings_[copy.entry].emplace(held_[copy.entry], trainer_.shards[copy.entry].view, gpu_);
      }
    }
  }
}

device::CopyTable Source::copies(const plan::Visit& visit) const {
  device::CopyTable table;
  for (const plan::Copy& copy : visit.packs) {
    const Part& part = parts_[copy.entry];
    bindings_[copy.entry].value().add_copy(part.at, part.tensor.dtype, copy, table);
  }
  return table;
}

}  // namespace weightcast::update
