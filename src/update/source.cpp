#include "update/source.hpp"

#include <algorithm>
#include <unordered_set>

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

void Source::find(std::span<const plan::Copy> copies) {
  bindings_.resize(held_.size());
  for (const plan::Copy& copy : copies) {
    if (!bindings_[copy.entry]) {
      bindings_[copy.entry].emplace(held_[copy.entry], trainer_.shards[copy.entry].view, gpu_);
    }
  }
}

std::vector<BoundCopy> Source::bind(std::span<const plan::Copy> copies) const {
  std::vector<BoundCopy> bound;
  bound.reserve(copies.size());
  for (const plan::Copy& copy : copies) {
    bound.push_back(bindings_[copy.entry].value().bind(parts_[copy.entry], copy));
  }
  return bound;
}

bool Source::shares_storage_with(const Tensors& tensors) const {
  std::unordered_set<const void*> storages;
  for (const at::Tensor& tensor : tensors) {
    storages.insert(tensor.storage().data());
  }
  storages.erase(nullptr);
  return std::ranges::any_of(trainer_.shards, [&](const Shard& shard) {
    return shard.view.has_storage() && storages.contains(shard.view.storage().data());
  });
}

}  // namespace weightcast::update
