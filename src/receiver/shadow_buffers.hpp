// The second copy of the weights, into which a staged update arrives.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <vector>

#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// Keeps its memory from one call to the next, because fresh memory is slow to touch.
class ShadowBuffers {
 public:
  /// One tensor for each original, with its strides and with any contents. Twins share memory just
  /// as their originals do, so a write shows through the same aliases. Those of an earlier call
  /// must no longer be used. Throws UsageError if there is no room.
  [[nodiscard]] Tensors of(const Tensors& originals);

  void free() { memory_.clear(); }

 private:
  /// The addresses that some overlapping originals span.
  struct Stretch {
    c10::DeviceIndex gpu;  ///< -1 for the host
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

/// Between tensors and their twins, either way. GPU work is left on the current stream.
void copy_each(const Tensors& to, const Tensors& from);

}  // namespace weightcast::receiver
