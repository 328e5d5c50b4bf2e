// The trainer's end of the pipeline: finds its shards, or reads its stream, for packing.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "binding/binding.hpp"
#include "sender/computed_shards.hpp"
#include "sender/reading.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::sender {

class Source {
 public:
  /// Throws UsageError for a shard that cannot be sent.
  Source(Trainer trainer, int rank);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() = default;

  [[nodiscard]] plan::Manifest manifest() const;
  /// How many shards it has, or items in its stream.
  [[nodiscard]] std::size_t size() const { return parts_.size(); }
  [[nodiscard]] const std::vector<std::string>& non_finite() const { return trainer_.non_finite; }
  /// The GPU of the first shard that is on a GPU.
  [[nodiscard]] std::optional<int> gpu() const { return gpu_; }
  /// The device of the first shard that is foreign.
  [[nodiscard]] std::optional<at::Device> foreign_device() const { return foreign_device_; }
  void work_with(std::optional<int> gpu) { gpu_ = gpu; }

  /// Returns once the trainer says that its shards hold `version`.
  void await(Version version) const;
  /// Begins an update or a check, which `forget` ends.
  void begin();
  /// Finds where the shards of these copies are now. The others may be offloaded.
  void find(std::span<const plan::Copy> copies);
  // The copies' shards must have been found. A quantised copy needs a QuantisingSource.
  [[nodiscard]] BoundCopy bind(const plan::Copy& copy) const;
  /// Whether the entry's copies point into the trainer's own tensor, which stays for the whole
  /// update.
  [[nodiscard]] bool is_read_in_place(plan::Index entry) const {
    return !streams() && !foreign_device_ && !shard_of(entry).compute;
  }
  /// Binds and finishes each.
  [[nodiscard]] std::vector<BoundCopy> bind(std::span<const plan::Copy> copies) const;
  /// The values in a box of an entry, in the declared dtype. They are copied only if necessary.
  [[nodiscard]] at::Tensor values(plan::Index entry, const Box& box) const;
  /// A view of that box as its shard holds it, for a shard on the GPU. It is undefined if the
  /// values would have to be computed or joined.
  [[nodiscard]] at::Tensor held_values(plan::Index entry, const Box& box) const;
  [[nodiscard]] at::Device device(plan::Index entry) const {
    return bindings_[entry].value().device();
  }
  [[nodiscard]] const Part& part(plan::Index entry) const { return parts_[entry]; }
  /// Says that the buckets of this kind are about to be packed, in order. Computed values are then
  /// kept for the copies that need them, until `finish` has been called for each.
  void expect(const plan::RankSchedule& schedule, bool patchable) const;
  void finish(const plan::Copy& copy) const;
  /// Frees the computed values that are kept. They belong to the stream on which they were made, so
  /// this comes before any other stream reads the source.
  void drop_computed() const { computed_ = {}; }
  /// Drops all references to the shards, so that the trainer may free them.
  void forget();

  [[nodiscard]] bool streams() const { return trainer_.stream.has_value(); }
  static constexpr std::size_t kAll = SIZE_MAX;
  /// Drops the stream's earlier items, and reads on until `end` have been read, or `kAll`. It
  /// finds the shards of `copies` among them. `look` runs after each item, and may `find` that one.
  void read(std::size_t end, std::span<const plan::Copy> copies,
            const std::function<void(plan::Index item)>& look);
  /// Calls `Reading::drain`. It does nothing without a stream, or before `begin`.
  void drain() noexcept;

  [[nodiscard]] bool shares_memory_with(const Tensors& tensors) const;

 private:
  [[nodiscard]] std::vector<Shard> shards() const;
  [[nodiscard]] const Shard& shard_of(plan::Index entry) const;
  /// The binding that has the entry's values, which is valid until the next call.
  [[nodiscard]] const Binding& readable(plan::Index entry) const;
  /// Calls `visit` with each entry that the copy reads.
  void for_each_read(const plan::Copy& copy, const auto& visit) const;
  void find_shard(plan::Index entry);
  /// The shards of the entry's tensor that overlap a box of it, each with its overlap.
  [[nodiscard]] std::map<plan::Index, Box> shares_of(plan::Index entry, const Box& box) const;

  Trainer trainer_;
  int rank_;
  std::optional<int> gpu_;
  std::optional<at::Device> foreign_device_;
  // For each shard:
  std::vector<Part> parts_;
  std::vector<DType> held_;  // the shard's dtype at construction
  std::vector<std::optional<Binding>> bindings_;
  std::unordered_multimap<std::string_view, plan::Index> by_tensor_;  // the names are in parts_

  std::vector<Shard> gotten_;
  bool computes_ = false;  // whether any shard that has been found is computed
  mutable ComputedShards computed_;
  std::optional<Reading> reading_;
  std::vector<plan::Index> held_items_;  // the stream's items that are still held
  at::Tensor item_;                      // the latest item, while `look` runs
};

}  // namespace weightcast::sender
