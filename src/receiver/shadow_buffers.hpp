// The memory into which a staged update arrives.
#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <vector>

#include "device/device.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// Holds one block on each device, and keeps it from one call to the next, because fresh pages are
/// slow to fault in and to pin.
class ShadowBuffers {
 public:
  struct Original {
    at::Tensor tensor;  ///< on the meta device, if it only describes one
    at::Device place;   ///< of its shadow copy
  };

  /// Both arguments must outlive it.
  ShadowBuffers(const int& rank, device::Device& device) : rank_(rank), device_(device) {}

  /// One uninitialised shadow copy for each original, with its strides. The copies alias one
  /// another just as their originals do. Copies from an earlier call must no longer be used. If
  /// memory runs out, it frees all that it holds and throws OutOfMemoryError.
  [[nodiscard]] Tensors of(const std::vector<Original>& originals,
                           const std::function<void()>& progress);

  void free() { blocks_.clear(); }

 private:
  void provide(at::Device place, std::int64_t bytes, const std::function<void()>& progress);
  [[nodiscard]] at::Tensor allocate_on_host(std::int64_t bytes,
                                            const std::function<void()>& progress) const;

  const int& rank_;
  device::Device& device_;
  std::unordered_map<at::Device, at::Tensor> blocks_;
};

/// Work on a GPU is left on the current stream, so keep `from` as it is until that is done.
void copy_tensor(const at::Tensor& to, const at::Tensor& from);
void copy_each(const Tensors& to, const Tensors& from);

}  // namespace weightcast::receiver
