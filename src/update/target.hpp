// The engine's end of the pipeline: its parameters, and which of them are valid.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/name_set.hpp"
#include "update/digest_sums.hpp"
#include "update/opening.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::update {

/// Adds a parameter and its parts to a manifest. Its runtime tensors are not looked at.
void describe(const Parameter& parameter, const NameSet& frozen, plan::Manifest& manifest);

class Target {
 public:
  /// One part of a parameter. They are numbered as in the manifest.
  struct Entry {
    plan::Index parameter;
    plan::Index canonical;
    const Part* part;
    /// If its parameter is lossy: its digest as it arrived, as in `plan::Statement`.
    std::optional<std::uint64_t> arrived = std::nullopt;
    bool arriving = false;  ///< some of it has, since its parameter was restored
  };
  struct Held {
    Parameter parameter;
    plan::Index first_entry = 0;
    plan::Index entries = 0;
    plan::Index frozen_entries = 0;
    bool lossy = false;  ///< a cast or its layout hides the bytes that arrived
    bool valid = false;
    bool half_made = false;  ///< its layout stopped part-way, so frozen parts are in doubt too
    std::optional<std::uint64_t> runtime_digest = std::nullopt;  ///< if lossy and ever written
    std::optional<Opening> opening = std::nullopt;

    [[nodiscard]] bool wholly_frozen() const { return entries > 0 && frozen_entries == entries; }
  };

  /// Throws UsageError for a parameter that contradicts itself, or that the mode cannot take. `rank`
  /// outlives it, and changes when the trainer restarts.
  Target(const Rollout& rollout, const int& rank, std::optional<int> gpu, Mode mode);

  [[nodiscard]] plan::Manifest manifest() const;
  [[nodiscard]] const std::vector<Held>& held() const { return held_; }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Throws, with nothing touched, unless these writes can be made and leave every parameter valid.
  void check(const std::vector<plan::Write>& writes) const;
  /// From now until `commit`, what is written counts as invalid.
  void invalidate(const std::vector<plan::Write>& writes);
  /// Invalidates each parameter that has no frozen part, and says whether there was any.
  bool drop();
  void commit();

  // Staged mode writes a twin of each parameter. In place, these three do nothing.
  /// Readies the twins for these writes, while the engine generates. It touches no runtime tensor.
  void stage(const std::vector<plan::Write>& writes);
  /// Copies what was written over the runtime tensors. GPU work is left on the current stream.
  void install(const std::vector<plan::Write>& writes);
  void free_twins();

  // A parameter goes through these in order. They throw HookError if its layout does.
  void restore(plan::Index parameter, plan::Write write);
  void unpack(const plan::Visit& visit, device::Slot& slot, const device::Await& await,
              DigestSums& sums);
  void post_process(plan::Index parameter, DigestSums& sums);
  /// Frees the parameters that a failure left open.
  void abandon();

 private:
  std::vector<Held> held_;
  std::vector<Entry> entries_;
  NameSet frozen_;
  const int& rank_;
  std::optional<int> gpu_;
};

}  // namespace weightcast::update
