// The layout that quantises a weight, in any format, and the same for a lone tensor.
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/text.hpp"
#include "layout/box_quantiser.hpp"
#include "layout/formats.hpp"
#include "layout/fp8.hpp"
#include "layout/matrices.hpp"
#include "layout/quantiser.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace layouts {
namespace {

/// compressed-tensors keeps the size of each matrix beside its INT4 codes.
bool has_shape_tensor(const Quantisation& quantisation) {
  return quantisation.format == Quantisation::Format::int4;
}

void write_shape(const Quantisation& quantisation, const Parameter& parameter) {
  if (has_shape_tensor(quantisation)) {
    const Shape words = parameter.runtime.at(0).sizes();
    parameter.runtime.back().select(-1, 0).fill_(rows_of(words));
    parameter.runtime.back().select(-1, 1).fill_(columns_of(words) * plan::kInt4Word.columns);
  }
}

/// "the FP8 blocks" or "the INT4 groups".
std::string name_blocks(const Quantisation& quantisation) {
  std::string name = text(quantisation);
  name = name.substr(0, name.find('-'));
  std::ranges::transform(name, name.begin(), [](unsigned char letter) {
    return static_cast<char>(std::toupper(letter));
  });
  return text("the ", name, quantisation.block.rows == 1 ? " groups" : " blocks");
}

/// Writes the outputs of a weight that holds `local`, in the shapes of `Quantisation::outputs`.
/// `largest` is as for `quantise_all`.
void quantise_whole(const Quantisation& quantisation, const LocalTensor& local,
                    const at::Tensor& weight, const Tensors& outputs, at::Tensor largest,
                    GpuQuantiser& gpu) {
  const plan::Recipe recipe{{quantisation, local.spec.dtype}};
  if (weight.is_cuda()) {
    // One scale for each matrix is stored as a vector.
    const auto as_stack = [&](const at::Tensor& it) {
      return it.dim() == weight.dim() ? it : it.view(in_blocks(weight.sizes(), plan::kWholeMatrix));
    };
    const Floats floats = Floats::of(local, weight);
    const Tensors to{outputs.at(0), as_stack(outputs.at(1))};
    const std::array crops{plan::Crop{plan::Output::values, Box::whole(to[0].sizes())},
                           plan::Crop{plan::Output::scales, Box::whole(to[1].sizes())}};
    if (gpu.takes(recipe, floats, crops, to)) {
      largest = largest.defined() ? as_stack(largest.flatten().expand({to[1].numel()}))
                                  : find_largest(recipe, {&floats, 1}, gpu);
      gpu.quantise(recipe, floats, largest, crops, to);
      return;
    }
  }
  if (!quantise_all(recipe.encoding, weight, outputs, largest)) {
    refuse_non_finite(local, weight);
  }
}

/// For codes and scales that a trainer made. They land in place.
class Prequantised final : public Layout {
 public:
  explicit Prequantised(const Quantisation& quantisation) : quantisation_(quantisation) {}

  [[nodiscard]] bool in_place() const override { return true; }
  [[nodiscard]] bool invertible() const override { return false; }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite /*unused*/) const override {
    return {parameter.runtime.begin(), parameter.runtime.begin() + std::ssize(parameter.canonical)};
  }
  void post_process(const Parameter& parameter, const Tensors& /*unused*/) const override {
    write_shape(quantisation_, parameter);
  }

 private:
  Quantisation quantisation_;
};

class Quantised final : public Splittable {
 public:
  explicit Quantised(const Quantisation& quantisation) : quantisation_(quantisation) {
    quantisation.check();
  }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    const LocalTensor& weight = unquantised_weight(canonical, text(quantisation_));
    if (quantisation_.block.columns != Block::kAll) {
      check_uncut(weight, quantisation_.block, name_blocks(quantisation_));
    }
    std::vector<TensorSpec> specs = quantisation_.outputs(weight.spec);
    if (has_shape_tensor(quantisation_)) {
      const Shape& shape = weight.spec.shape;
      specs.push_back({weight.spec.name + "_shape", DType::int32,
                       shape.size() == 2 ? Shape{2} : Shape{shape[0], 2}});
    }
    return specs;
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    const LocalTensor& local = parameter.canonical.at(0);
    // The kernel trusts these shapes.
    check_spec(local.spec, canonical.at(0));
    for (std::size_t index = 0; const TensorSpec& spec : quantisation_.outputs(local.spec)) {
      check_spec(spec, parameter.runtime.at(index++));
    }
    GpuQuantiser::use([&](GpuQuantiser& gpu) {
      quantise_whole(quantisation_, local, canonical[0], parameter.runtime, {}, gpu);
    });
    write_shape(quantisation_, parameter);
  }

  /// A scale for the whole matrix depends on the engine rank's own shard, which no trainer rank
  /// knows.
  [[nodiscard]] std::optional<Split> split() const override {
    if (quantisation_.needs_largest()) {
      return std::nullopt;
    }
    return Split{quantisation_, std::make_shared<const Prequantised>(quantisation_)};
  }

 private:
  Quantisation quantisation_;
};

/// Throws unless `largest` can stand for the largest magnitudes of `weight`, which holds `local`.
void check_largest(const Quantisation& quantisation, const LocalTensor& local,
                   const at::Tensor& weight, const at::Tensor& largest) {
  if (!quantisation.needs_largest()) {
    throw UsageError(text(quantisation, " does not depend on the largest magnitude of a whole ",
                          "matrix; leave largest out"));
  }
  const at::Tensor own = largest_of_each(weight);
  if (!are_finite(own)) {
    refuse_non_finite(local, weight);
  }
  if (largest.numel() != 1 && largest.numel() != own.numel()) {
    throw UsageError(text("largest has ", largest.numel(), " elements, but the weight is ",
                          local.spec.shape, "; give one, or one for each matrix"));
  }
  const at::Tensor given = largest.flatten().to(weight.device(), weight.scalar_type());
  if (!given.isfinite().logical_and_(given.ge(own)).all().item<bool>()) {
    throw UsageError(text("largest must be finite in ", local.spec.dtype,
                          ", and at least the weight's own largest magnitude, ",
                          own.max().item<float>()));
  }
}

}  // namespace
}  // namespace layouts

Tensors quantise(const Quantisation& quantisation, const at::Tensor& weight,
                 const at::Tensor& largest) {
  const c10::NoGradGuard no_grad;
  const LocalTensor local{spec_of("weight", weight), {}};
  const std::vector<TensorSpec> specs = quantisation.outputs(local.spec);
  if (weight.is_meta()) {
    throw UsageError("a weight on the meta device has no values to quantise; use outputs()");
  }
  if (largest.defined()) {
    layouts::check_largest(quantisation, local, weight, largest);
  }
  Tensors outputs;
  for (const TensorSpec& spec : specs) {
    outputs.push_back(allocate_tensor(spec, weight.device()));
  }
  layouts::GpuQuantiser gpu;
  layouts::quantise_whole(quantisation, local, weight, outputs, largest, gpu);
  gpu.launch();
  gpu.check();
  return outputs;
}

std::shared_ptr<const Layout> quantised_layout(const Quantisation& quantisation) {
  return std::make_shared<const layouts::Quantised>(quantisation);
}

std::shared_ptr<const Layout> fp8_layout(Fp8Scales scales) {
  return quantised_layout(layouts::quantisation_of(scales));
}

std::shared_ptr<const Layout> int4_layout() { return quantised_layout(layouts::kSlimeInt4); }

}  // namespace weightcast
