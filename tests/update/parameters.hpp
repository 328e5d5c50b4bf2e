// Parameters with layouts, and their oracle.
#pragma once

#include "base/text.hpp"
#include "support/tensors.hpp"
#include "update/values.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::test {

inline LocalTensor as(Role role, LocalTensor tensor) {
  tensor.role = role;
  return tensor;
}

inline Parameter poisoned_parameter(const std::vector<LocalTensor>& canonical,
                                    const std::shared_ptr<const Layout>& layout) {
  Parameter parameter{canonical.front().spec.name, canonical, {}, layout};
  for (const TensorSpec& spec : layout->runtime_specs(canonical)) {
    parameter.runtime.push_back(poisoned(spec.shape, spec.dtype));
  }
  return parameter;
}

/// Compares with a fresh parameter that is loaded once, with no broadcaster.
inline testing::AssertionResult equals_cold_load(const Parameter& hot,
                                                 const VersionOf& version_of) {
  const Parameter cold = poisoned_parameter(hot.canonical, hot.layout);
  const Tensors canonical = cold.layout->restore(cold, Overwrite::whole);
  for (std::size_t i = 0; i < canonical.size(); ++i) {
    canonical[i].copy_(cold_load(cold.canonical[i], version_of));
  }
  cold.layout->post_process(cold, canonical);
  for (std::size_t i = 0; i < cold.runtime.size(); ++i) {
    if (auto same = same_bytes(to_host(hot.runtime[i]), cold.runtime[i]); !same) {
      return same << " in runtime tensor " << i << " of " << hot.name;
    }
  }
  return testing::AssertionSuccess();
}

/// [experts, 2 * inner, hidden], from a gate and an up for each expert.
inline LocalTensor w13(int experts, int inner, int hidden) {
  LocalTensor stack{{"w13", DType::bfloat16, {experts, 2 * inner, hidden}}, {}};
  for (int expert = 0; expert < experts; ++expert) {
    for (const int half : {0, 1}) {
      const TensorSpec tensor{
          text(half == 0 ? "gate" : "up", expert), DType::bfloat16, {inner, hidden}};
      stack.parts.push_back({tensor, Box::whole(tensor.shape), {expert, half * inner, 0}});
    }
  }
  return as(Role::experts_gate_up, stack);
}

}  // namespace weightcast::test
