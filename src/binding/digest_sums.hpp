// Accumulates keyed digests of tensors, on the host or asynchronously on a GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "binding/binding.hpp"

namespace weightcast {

/// Adds digests to sums. GPU digests are asynchronous, so a sum must not move until `settle`.
class DigestSums {
 public:
  /// Says that the digest of one of a bucket's copies, times an odd key, counts towards a sum.
  struct Share {
    std::size_t copy;
    std::uint64_t key;
    std::uint64_t* sum;
  };

  explicit DigestSums(std::shared_ptr<device::Device> device) : device_(std::move(device)) {}

  /// Discards any digests that a failure left pending.
  void begin();
  /// Like `begin`, and also allocates for that many digests: calls of `add`, copies of buckets,
  /// and words of `gpu_digests`.
  void reserve(std::size_t digests);

  /// Adds the digest times `key`, which is odd, to `sum`. It may not be read until `launch`.
  void add(const BoundCopy& copy, std::uint64_t key, std::uint64_t& sum);
  /// Digests each copy that has a share, once, and launches them.
  void add(std::span<const BoundCopy> copies, std::span<const Share> shares);
  /// Adds the digests of entire tensors to `sum`, and launches them.
  void add_tensors(const std::string& name, const std::vector<at::Tensor>& tensors,
                   std::optional<int> gpu, std::uint64_t& sum);

  /// These two move a bucket's copies, and digest the bytes that they move. On a GPU that is one
  /// launch.
  void pack(device::Slot& slot, std::span<const BoundCopy> copies, std::span<const Share> shares);
  void unpack(device::Slot& slot, std::span<const BoundCopy> copies, std::span<const Share> shares,
              const device::Await& await);

  // These two serve a kernel that the caller launches on the current stream, before it calls any
  // other method. They give GPU memory that lasts until `settle`.

  /// Returns `count` zeroed words. The kernel adds a digest to each, and a share's `copy` is the
  /// index of its word.
  [[nodiscard]] std::uint64_t* gpu_digests(std::size_t count, std::span<const Share> shares);
  /// The kernel's table. It is uploaded only if the GPU does not have these very bytes already.
  template <typename Row>
  [[nodiscard]] const Row* gpu_table(std::span<const Row> rows) {
    return reinterpret_cast<const Row*>(digester_->keep(std::as_bytes(rows)));
  }

  void launch();
  void settle(const device::Await& await);

 private:
  struct PendingTerm {
    std::size_t term;
    std::uint64_t key;
    std::uint64_t* sum;
  };

  void move(std::span<const BoundCopy> copies, std::span<const Share> shares,
            const std::function<void(const device::CopyTable&)>& transfer);

  std::shared_ptr<device::Device> device_;
  std::unique_ptr<device::Digester> digester_;
  std::vector<BoundCopy> unlaunched_;
  std::vector<PendingTerm> terms_;
  std::size_t count_ = 0;  ///< of the digester's terms, launched or not
};

}  // namespace weightcast
