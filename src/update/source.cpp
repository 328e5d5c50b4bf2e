#include "update/source.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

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

bool Source::shares_memory_with(const Tensors& tensors) const {
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool is_shard;
  };
  std::vector<Extent> extents;
  const auto add = [&](const at::Tensor& tensor, bool is_shard) {
    if (tensor.has_storage() && tensor.storage().data() != nullptr && tensor.numel() > 0) {
      const auto begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
      extents.push_back({begin, begin + span_bytes(tensor), is_shard});
    }
  };
  std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { add(tensor, false); });
  std::ranges::for_each(trainer_.shards, [&](const Shard& shard) { add(shard.view, true); });
  std::ranges::sort(extents, {}, &Extent::begin);

  std::array<std::uintptr_t, 2> reach{};  // of the tensors so far, and of the shards
  for (const auto& [begin, end, is_shard] : extents) {
    if (begin < reach[is_shard ? 0 : 1]) {
      return true;
    }
    reach[is_shard ? 1 : 0] = std::max(reach[is_shard ? 1 : 0], end);
  }
  return false;
}

}  // namespace weightcast::update
