#include "layout/fp8.hpp"

#include <ATen/ops/arange.h>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace layouts {
namespace {

bool has_blocks(Fp8Scales scales) {
  return scales == Fp8Scales::block || scales == Fp8Scales::block_ue8m0;
}

std::string scale_name(const TensorSpec& weight, Fp8Scales scales) {
  return weight.name + (has_blocks(scales) ? "_scale_inv" : "_scale");
}

class StoredFp8 final : public Layout {
 public:
  [[nodiscard]] bool in_place() const override { return true; }
  /// Codes and scales must be written together: new codes with old scales would be a wrong weight.
  [[nodiscard]] bool invertible() const override { return false; }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    if (canonical.empty()) {
      throw UsageError("a stored FP8 weight needs canonical tensors");
    }
    const TensorSpec& weight = canonical.front().spec;
    const std::optional<Fp8Scales> kind = stored_scales(canonical);
    if (weight.dtype != DType::float8_e4m3fn) {
      throw UsageError(text(weight.name, " is ", weight.dtype,
                            ", but a weight that is stored quantised must be float8_e4m3fn"));
    }
    if (!kind) {
      throw UsageError(text(weight.name, " is ", weight.dtype,
                            " but comes with no scale; it needs ", "one tensor after it, ",
                            scale_name(weight, Fp8Scales::block), " or ",
                            scale_name(weight, Fp8Scales::channel)));
    }
    const Quantisation quantisation = quantisation_of(*kind);
    check_matrices(weight, text(quantisation));
    if (has_blocks(*kind)) {
      check_uncut(canonical.front(), quantisation.block, "the FP8 blocks");
    }
    const TensorSpec& scale = canonical[1].spec;
    const Shape expected = in_blocks(weight.shape, quantisation.block);
    if (scale.shape != expected || !is_wide_float(scale.dtype)) {
      throw UsageError(text(scale.name, " is ", scale.dtype, scale.shape, ", but ", weight.name,
                            weight.shape, " needs floats of the shape ", expected, " for ",
                            quantisation));
    }
    return {weight, scale};
  }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite /*unused*/) const override {
    return parameter.runtime;
  }
  void post_process(const Parameter& /*unused*/, const Tensors& /*unused*/) const override {}
};

}  // namespace

std::optional<Fp8Scales> stored_scales(const std::vector<LocalTensor>& canonical) {
  for (const Fp8Scales kind : {Fp8Scales::block, Fp8Scales::channel}) {
    if (canonical.size() == 2 && canonical[1].spec.name == scale_name(canonical[0].spec, kind)) {
      return kind;
    }
  }
  return std::nullopt;
}

Quantisation quantisation_of(Fp8Scales scales) {
  Quantisation quantisation{Quantisation::Format::fp8, plan::kFp8Block,
                            Quantisation::Convention::slime};
  if (scales == Fp8Scales::block_ue8m0) {
    quantisation.format = Quantisation::Format::fp8_ue8m0;
  } else if (!has_blocks(scales)) {
    quantisation.block = scales == Fp8Scales::channel ? plan::kChannel : plan::kWholeMatrix;
  }
  return quantisation;
}

at::Tensor dequantise(const at::Tensor& codes, const at::Tensor& scales, Block block,
                      std::int64_t first, std::int64_t count) {
  const auto blocks = [&](std::int64_t begin, std::int64_t end, std::int64_t step) {
    return at::arange(begin, end, scales.options().dtype(at::kLong)).floor_divide_(step);
  };
  const at::Tensor each = scales.index_select(0, blocks(first, first + count, block.rows))
                              .index_select(1, blocks(0, codes.size(1), block.columns));
  return codes.narrow(0, first, count).to(at::kFloat).mul_(each);
}

}  // namespace layouts

std::shared_ptr<const Layout> stored_fp8_layout() {
  static const auto layout = std::make_shared<const layouts::StoredFp8>();
  return layout;
}

}  // namespace weightcast
