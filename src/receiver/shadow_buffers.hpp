// The second copy of the weights, into which a staged update arrives.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// The memory is kept from one call to the next, because fresh pages are slow to fault in.
class ShadowBuffers {
 public:
  /// One uninitialised shadow copy for each original, with its strides. The copies alias one
  /// another just as their originals do. Copies from an earlier call must no longer be used. Throws
  /// UsageError if memory runs out.
  [[nodiscard]] Tensors of(const Tensors& originals);

  void free() { memory_.clear(); }

 private:
  /// The addresses that some overlapping originals span.
  struct Stretch {
    /// The device, and for a foreign one the storage, from whose start its addresses count.
    std::tuple<c10::DeviceType, c10::DeviceIndex, std::uintptr_t> space;
    std::uintptr_t begin;
    std::uintptr_t end;

    auto operator<=>(const Stretch&) const = default;
  };

  [[nodiscard]] static Stretch stretch_of(const at::Tensor& tensor);
  /// In order, and disjoint.
  [[nodiscard]] static std::vector<Stretch> stretches_of(const Tensors& tensors);
  void provide(const std::vector<Stretch>& stretches);

  std::map<Stretch, at::Tensor> memory_;
};

/// Copies between tensors and their shadow copies. GPU work is left on the current stream.
void copy_each(const Tensors& to, const Tensors& from);

}  // namespace weightcast::receiver
