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
  /// Finds where the shards that this update reads are now. The others may be offloaded.
  void bind(const plan::Itinerary& itinerary);
  [[nodiscard]] device::CopyTable copies(const plan::Visit& visit) const;
  /// Lets the trainer free what it likes.
  void unbind() { bindings_.clear(); }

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
