// The host path: hands bands of rows to the vectorised kernels, on ATen's threads.
//
// Each function takes stacks of matrices, and writes through transposed views as well. It declines,
// with nothing written, unless this CPU has the kernels and the tensors are in host memory with
// adjacent elements along a row. The caller then takes the ATen form.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/host/kernels.hpp"
#include "layout/checks.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// While an instance lives, the host path and the GPU's kernel decline on this thread, so that they
/// can be compared with ATen.
class AtenOnly {
 public:
  AtenOnly();
  AtenOnly(const AtenOnly&) = delete;
  AtenOnly& operator=(const AtenOnly&) = delete;
  ~AtenOnly();

  [[nodiscard]] static bool is_on();
};

using kernels::host::Scaling;

enum class Toward : std::uint8_t { runtime, canonical };

namespace host {

/// `to.copy_(from)`, if one of them is a transposed view.
[[nodiscard]] bool copy_transposed(const at::Tensor& to, const at::Tensor& from);

/// Copies between experts (`w13` if `gated`, or else `w2`) and FlashInfer's blocks.
[[nodiscard]] bool move_blocks(Toward toward, bool gated, const at::Tensor& experts,
                               const at::Tensor& runtime);

/// Fills `largest`, a contiguous float32 tensor with an element for each block.
[[nodiscard]] bool find_largest(const at::Tensor& weight, Block block, const at::Tensor& largest);

/// `scales` is float32, with an element for each block.
[[nodiscard]] bool to_fp8(const at::Tensor& weight, const at::Tensor& scales, Block block,
                          Scaling scaling, const at::Tensor& codes);

/// Returns whether every element was finite, or nothing if the host path declines.
[[nodiscard]] std::optional<bool> to_int4(const at::Tensor& weight, const at::Tensor& packed,
                                          const at::Tensor& scales);

}  // namespace host
}  // namespace weightcast::layouts
