// compressed-tensors' packed INT4, symmetric, with slime's scales.
#include "base/text.hpp"
#include "layout/host.hpp"
#include "layout/matrices.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace layouts {
namespace {

constexpr Block kGroup{1, 32};
constexpr Block kWord{1, 8};

/// Returns whether every element was finite.
bool quantise(const at::Tensor& weight, const at::Tensor& packed, const at::Tensor& scales) {
  if (const std::optional<bool> finite = host::to_int4(weight, packed, scales)) {
    return *finite;
  }
  at::Tensor worst = weight.new_zeros({}, at::kFloat);
  for (const Slab& slab : slabs(weight)) {
    const at::Tensor groups = widened(slab.of(weight)).unflatten(2, {-1, kGroup.columns});
    const at::Tensor largest = groups.amax(3, true).maximum(groups.amin(3, true).neg_());
    const at::Tensor scale = largest.mul(1.0F / 7.0F).clamp_min_(1e-5F);
    const at::Tensor nibbles = groups.div_(scale).round_().add_(8).flatten(2, 3).to(at::kByte);
    // Little-endian words put the first column in the lowest nibble.
    const at::Tensor bytes = nibbles.slice(2, 0, {}, 2).add(nibbles.slice(2, 1, {}, 2), 16);
    slab.of(packed).copy_(bytes.view(at::kInt));
    slab.of(scales).copy_(scale.squeeze(3));
    worst = worst.maximum(largest.max());
  }
  return worst.isfinite().item<bool>();  // the only wait for a GPU
}

class Int4 final : public Layout {
 public:
  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    const LocalTensor& weight = unquantised_weight(canonical, "int4");
    const auto& [name, dtype, shape] = weight.spec;
    check_uncut(weight, kGroup, "the INT4 groups");
    if (columns_of(shape) % kGroup.columns != 0) {
      throw UsageError(text(name, shape, " has ", columns_of(shape), " columns, but int4 needs a ",
                            "multiple of ", kGroup.columns, "; use another layout"));
    }
    return {{name + "_packed", DType::int32, in_blocks(shape, kWord)},
            {name + "_scale", dtype, in_blocks(shape, kGroup)},
            {name + "_shape", DType::int32, shape.size() == 2 ? Shape{2} : Shape{shape[0], 2}}};
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    const at::Tensor weight = stacked(canonical.at(0));
    if (!quantise(weight, stacked(parameter.runtime.at(0)), stacked(parameter.runtime.at(1)))) {
      refuse_non_finite(parameter.canonical.at(0), canonical[0]);
    }
    parameter.runtime.at(2).select(-1, 0).fill_(weight.size(1));
    parameter.runtime.at(2).select(-1, 1).fill_(weight.size(2));
  }
};

}  // namespace
}  // namespace layouts

std::shared_ptr<const Layout> int4_layout() {
  static const auto layout = std::make_shared<const layouts::Int4>();
  return layout;
}

}  // namespace weightcast
