// The trainer's end of the pipeline.
#pragma once

#include <optional>
#include <vector>

#include "update/binding.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::update {

class Source {
 public:
  /// Throws UsageError for a shard that cannot be sent.
  Source(Trainer trainer, int rank, std::optional<int> gpu);

  [[nodiscard]] plan::Manifest manifest() const;

  /// Returns once the trainer says that its shards hold `version`.
  void await(Version version) const;
  /// Finds where the shards of these copies are now. The others may be offloaded.
  void find(std::span<const plan::Copy> copies);
  /// Their shards must have been found.
  [[nodiscard]] std::vector<BoundCopy> bind(std::span<const plan::Copy> copies) const;
  /// Lets the trainer free what it likes.
  void forget() { bindings_.clear(); }

  [[nodiscard]] bool shares_memory_with(const Tensors& tensors) const;

 private:
  Trainer trainer_;
  int rank_;
  std::optional<int> gpu_;
  // For each shard:
  std::vector<TensorSpec> held_;  // as its view was when the plan was made
  std::vector<Part> parts_;
  std::vector<std::optional<Binding>> bindings_;
};

}  // namespace weightcast::update
