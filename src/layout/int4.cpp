// compressed-tensors' packed INT4, symmetric, with slime's scales.
#include <limits>

#include "base/text.hpp"
#include "layout/host.hpp"
#include "layout/matrices.hpp"
#include "layout/quantiser.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace layouts {
namespace {

constexpr Block kGroup = plan::kInt4Group;
constexpr Block kWord = plan::kInt4Word;

at::Tensor scales_from(const at::Tensor& largest) {
  return largest.mul(1.0F / 7.0F).clamp_min_(1e-5F);
}

/// Returns a tensor that is finite if every element was.
at::Tensor pack(const at::Tensor& weight, const at::Tensor& packed, const at::Tensor& scales) {
  at::Tensor worst = weight.new_zeros({}, at::kFloat);
  if (const std::optional<bool> finite = host::to_int4(weight, packed, scales)) {
    return *finite ? worst : worst.fill_(std::numeric_limits<float>::infinity());
  }
  for (const Slab& slab : slabs(weight)) {
    const at::Tensor groups = widened(slab.of(weight)).unflatten(2, {-1, kGroup.columns});
    const at::Tensor largest = groups.amax(3, true).maximum(groups.amin(3, true).neg_());
    const at::Tensor scale = scales_from(largest);
    const at::Tensor nibbles = groups.div_(scale).round_().add_(8).flatten(2, 3).to(at::kByte);
    // Little-endian words put the first column in the lowest nibble.
    const at::Tensor bytes = nibbles.slice(2, 0, {}, 2).add(nibbles.slice(2, 1, {}, 2), 16);
    slab.of(packed).copy_(bytes.view(at::kInt));
    slab.of(scales).copy_(scale.squeeze(3));
    worst = worst.maximum(largest.max());
  }
  return worst;
}

void write_shape(const Parameter& parameter) {
  const Shape words = parameter.runtime.at(0).sizes();
  parameter.runtime.at(2).select(-1, 0).fill_(rows_of(words));
  parameter.runtime.at(2).select(-1, 1).fill_(columns_of(words) * kWord.columns);
}

/// For words and scales that a trainer made. Both land in place.
class PackedInt4 final : public Layout {
 public:
  [[nodiscard]] bool in_place() const override { return true; }
  [[nodiscard]] bool invertible() const override { return false; }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite /*unused*/) const override {
    return {parameter.runtime.at(0), parameter.runtime.at(1)};
  }
  void post_process(const Parameter& parameter, const Tensors& /*unused*/) const override {
    write_shape(parameter);
  }
};

class Int4 final : public Splittable {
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
    const at::Tensor worst = pack(stacked(canonical.at(0)), stacked(parameter.runtime.at(0)),
                                  stacked(parameter.runtime.at(1)));
    if (!are_finite(worst)) {  // the only wait for a GPU
      refuse_non_finite(parameter.canonical.at(0), canonical[0]);
    }
    write_shape(parameter);
  }

  [[nodiscard]] std::optional<Split> split() const override {
    return Split{{Quantisation::Format::int4, kGroup, Quantisation::Convention::slime},
                 std::make_shared<const PackedInt4>()};
  }
};

}  // namespace

bool quantise_int4(plan::Coding coding, const at::Tensor& weight, const at::Tensor& to) {
  if (coding.output == plan::Coding::Output::scales) {
    const at::Tensor largest = largest_magnitudes(weight, kGroup);
    to.copy_(scales_from(largest));
    return are_finite(largest);
  }
  pack(weight, to, weight.new_empty(in_blocks(weight.sizes(), kGroup)));
  return true;
}

}  // namespace layouts

std::shared_ptr<const Layout> int4_layout() {
  static const auto layout = std::make_shared<const layouts::Int4>();
  return layout;
}

}  // namespace weightcast
