// The engine's end of the pipeline: its parameters, and which of them are valid.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/name_set.hpp"
#include "binding/digest_sums.hpp"
#include "receiver/description.hpp"
#include "receiver/feed_scratch.hpp"
#include "receiver/restored_parameter.hpp"
#include "receiver/staging.hpp"
#include "receiver/unrounded.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::receiver {

class Target {
 public:
  /// A record of the bytes that arrived for one part of a lossy parameter.
  struct Arrival {
    std::uint64_t digest = 0;  ///< as in `plan::RankDigests`
    /// The sum of the pieces' keys. Other engines' sharding changes the pieces, and so the digest.
    std::uint64_t cut = 0;
  };
  /// One of a parameter's ordinary parts, or of its feeds, which come after those. They are
  /// numbered as in the manifest.
  struct Entry {
    plan::Index parameter;
    plan::Index canonical;  ///< for an ordinary part
    Part* part;             ///< with the dtype in which it arrives
    DType given;            ///< the part's dtype as the program gave it
    std::optional<DType> unrounded_from = std::nullopt;  ///< what the trainer declares instead
    std::optional<Arrival> arrived = std::nullopt;
    std::optional<Arrival> arriving = std::nullopt;  ///< replaces `arrived` at the commit
  };
  struct Held {
    Parameter parameter;
    std::vector<Feed> feeds = {};
    plan::Index first_entry = 0;
    plan::Index entries = 0;
    plan::Index frozen_entries = 0;
    bool lossy = false;  ///< a cast or its layout hides the bytes that arrived
    bool valid = false;
    bool half_made = false;  ///< its layout failed part-way, so frozen parts may be damaged too
    bool watched = false;    ///< an update may omit some of it, as untrained
    /// If it is lossy or watched, and has been written.
    std::optional<std::uint64_t> runtime_digest = std::nullopt;
    /// Replaces `runtime_digest` at the commit.
    std::optional<std::uint64_t> coming_digest = std::nullopt;
    std::optional<Parameter> prequantised = std::nullopt;  ///< if its layout's feeds are quantised
    std::optional<RestoredParameter> restored = std::nullopt;
    std::optional<FeedScratch> scratch = std::nullopt;  ///< while it is restored

    void close() {
      scratch.reset();
      restored.reset();
      prequantised.reset();
    }
    [[nodiscard]] plan::Index first_feed_entry() const {
      return first_entry + entries - static_cast<plan::Index>(feeds.size());
    }
    /// Whether its runtime tensors hold nothing but its parts.
    [[nodiscard]] bool is_bare() const;
    [[nodiscard]] bool wholly_frozen() const { return entries > 0 && frozen_entries == entries; }
  };

  /// Throws UsageError for a parameter that is inconsistent. `rank` and `device` outlive the
  /// target, and the rank changes when the trainer restarts.
  Target(const Rollout& rollout, const int& rank, const Options& options, device::Device& device);

  /// Runs whenever the rank connects to a trainer. A tensor that the trainer would round, and that
  /// this rank keeps wider than its other weights, arrives as float32 from now on.
  void avoid_rounding(const Rounded& rounded);

  [[nodiscard]] plan::Manifest manifest() const;
  [[nodiscard]] const std::vector<Held>& held() const { return held_; }
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Throws, with nothing touched, unless these writes can be made and leave every parameter valid.
  void check(const std::vector<plan::Write>& writes) const;
  [[nodiscard]] bool is_valid() const;
  /// From now on, records a digest of each parameter that these writes leave wholly or partly
  /// alone.
  void watch(const std::vector<plan::Write>& writes);
  /// Whether all parameters are valid, and the watched ones are as their last update left them.
  [[nodiscard]] bool is_intact(DigestSums& sums, const device::Await& await,
                               const std::function<void()>& progress) const;
  /// The versions that the parameters left unwritten may hold, or none if all that train are
  /// written.
  [[nodiscard]] std::vector<Version> bases(const std::vector<plan::Write>& writes) const;
  /// Changes `writes` so that parameters that a delta may patch are restored with their present
  /// values.
  void keep_bases(std::vector<plan::Write>& writes) const;
  /// From now until `commit`, what is written counts as invalid.
  void invalidate(const std::vector<plan::Write>& writes, Version version);
  /// Invalidates each parameter that has no frozen part, and returns whether there was any.
  bool drop();
  void commit(Version version);

  /// Whether some of the bytes that arrive for the parameter may land in host memory.
  [[nodiscard]] bool lands_on_host(plan::Index parameter) const;

  // Staged mode writes a shadow copy of each parameter. In-place mode ignores these three calls.
  /// Prepares shadow copies for these writes while the engine generates. No runtime tensor changes.
  void stage(const std::vector<plan::Write>& writes, const device::Await& await,
             const std::function<void()>& progress);
  /// Makes the runtime tensors from what was written, in the parameters' order. GPU work is left on
  /// the current stream. It throws HookError if a layout does.
  void install(const std::vector<plan::Write>& writes, DigestSums& sums, const device::Await& await,
               const std::function<void()>& progress);
  void free_shadows();

  // A parameter goes through these in order. They throw HookError if its layout does.
  void restore(plan::Index parameter, plan::Write write,
               std::span<const plan::Quantiser> quantisers);
  /// `checksum`, unless it is null, gains the digest of each chunk times its `key_of` in the op.
  void unpack(const plan::BucketOp& op, device::Slot& slot, const device::Await& await,
              DigestSums& sums, std::uint64_t* checksum);
  /// The destinations of the op's chunks, for applying a patch.
  [[nodiscard]] std::vector<BoundCopy> bind(const plan::BucketOp& op) const;
  /// Records that the op's chunks arrive, and lists the sums to which the digests of its unpacks
  /// must be added, as `unpack` does for itself.
  [[nodiscard]] std::vector<DigestSums::Share> note_arrival(const plan::BucketOp& op,
                                                            std::uint64_t* checksum);
  void post_process(plan::Index parameter, DigestSums& sums);
  /// Frees the parameters that a failure left open.
  void abandon();

 private:
  [[nodiscard]] std::span<Entry> entries_of(const Held& held);
  [[nodiscard]] std::vector<const void*> addresses() const;
  [[nodiscard]] std::vector<plan::Manifest::Tie> present_ties() const;
  void forget_uncommitted(Held& held);
  void record_digest(Held& held, const Tensors& runtime, DigestSums& sums) const;

  std::vector<Held> held_;
  std::vector<Entry> entries_;
  NameSet frozen_;
  bool has_narrow_floats_;
  std::vector<plan::Manifest::Tie> ties_;
  std::vector<const void*> addresses_;  // of the runtime tensors, when the ties were found
  // The last committed version, and the version of each update that has failed since. Those updates
  // left the still valid parameters untouched.
  std::vector<Version> bases_;
  const int& rank_;
  std::optional<int> gpu_;
  device::Device& device_;
  std::optional<Staging> staging_;  // in staged mode
};

}  // namespace weightcast::receiver
