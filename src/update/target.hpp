// The engine's end of the pipeline: restore, copy and post-process, and which parameters are valid.
#pragma once

#include <optional>
#include <vector>

#include "base/name_set.hpp"
#include "update/binding.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::update {

/// Adds a parameter and its parts to a manifest. Its runtime tensors are not looked at.
void describe(const Parameter& parameter, const NameSet& frozen, plan::Manifest& manifest);

class Target {
 public:
  /// Throws UsageError for a parameter that contradicts itself.
  Target(const Rollout& rollout, int rank, std::optional<int> gpu);

  [[nodiscard]] plan::Manifest manifest() const;

  /// Throws, with nothing touched, if these writes cannot be made or would leave a parameter
  /// invalid.
  void check(const std::vector<plan::Write>& writes) const;
  /// From now until `commit`, what is written counts as invalid.
  void invalidate(const std::vector<plan::Write>& writes);
  void commit();

  // These two throw HookError if the layout does.
  void restore(plan::Index parameter, plan::Write write);
  void post_process(plan::Index parameter);
  /// Its parameters must have been restored.
  [[nodiscard]] device::CopyTable copies(const plan::Visit& visit) const;
  /// Frees the parameters that a failure left open.
  void abandon();

 private:
  struct Entry {
    plan::Index parameter;
    plan::Index canonical;
    const Part* part;
  };
  /// What a parameter has from restore until post-process.
  struct Opening {
    Tensors canonical;
    std::vector<Binding> bindings;
    std::vector<const void*> runtime_addresses;
  };

  std::vector<Parameter> parameters_;
  NameSet frozen_;
  int rank_;
  std::optional<int> gpu_;
  std::vector<Entry> entries_;  // in the order of the manifest
  std::vector<Opening> openings_;
  std::vector<bool> valid_;
};

}  // namespace weightcast::update
