// The built-in layouts that do any work. One that is listed here is compared between the GPU and
// the host, and timed on both.
#pragma once

#include <array>

#include "weightcast/layouts.hpp"

namespace weightcast::test {

struct LayoutCase {
  const char* names;  ///< for `layout_rule`
  Role role = Role::experts_gate_up;

  /// The weight for a stack of experts. Under `mla` it is one matrix, with a head for each 256
  /// rows as in DeepSeek-V3, or else for each expert.
  [[nodiscard]] LocalTensor weight(const Shape& stack, DType dtype = DType::bfloat16) const {
    if (role != Role::latent_up) {
      return {{"w", dtype, stack}, {}, {}, role};
    }
    const std::int64_t rows = stack[1] % 256 == 0 ? 256 : stack[1];
    const LatentHead head{rows / 2, rows - (rows / 2)};
    return {{"kv_b_proj.weight", dtype, {stack[0] * stack[1], stack[2]}}, {}, {}, role, head};
  }

  /// Every byte of its runtime tensors is `poison`. Give two parameters different ones, so that a
  /// byte that is left unwritten differs.
  [[nodiscard]] Parameter allocate(const std::vector<LocalTensor>& canonical, at::Device device,
                                   int poison) const {
    Parameter parameter = Parameter::allocate(canonical, layout_rule(names)(canonical), device);
    for (const at::Tensor& tensor : parameter.runtime) {
      tensor.view(at::kByte).fill_(poison);
    }
    return parameter;
  }
};

inline constexpr auto kLayoutCases = std::to_array<LayoutCase>({
    {"transposed"},
    {"flashinfer"},
    {"fp8-block"},
    {"fp8-block,ue8m0"},
    {"fp8-channel"},
    {"fp8-tensor"},
    {"int8"},
    {"int4"},
    {"mxfp8"},
    {"mxfp4"},
    {"nvfp4"},
    {"fp8-block,transposed"},
    {"int4,transposed"},
    {"mla", Role::latent_up},
});

}  // namespace weightcast::test
