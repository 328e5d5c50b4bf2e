// The FP8 e4m3fn layouts: the quantiser, and weights that are stored as FP8.
#include "layout/fp8.hpp"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "layout/host.hpp"
#include "layout/matrices.hpp"
#include "layout/quantiser.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace layouts {
namespace {

using Format = Quantisation::Format;
constexpr auto kSlime = Quantisation::Convention::slime;

constexpr float kLargestCode = 448;

/// The formats that a trainer can quantise to. A per-tensor scale would need the entire matrix for
/// each bucket.
constexpr std::array<std::pair<Fp8Scales, Quantisation>, 3> kFormats{
    {{Fp8Scales::block, {Format::fp8, plan::kFp8Block, kSlime}},
     {Fp8Scales::block_ue8m0, {Format::fp8_ue8m0, plan::kFp8Block, kSlime}},
     {Fp8Scales::channel, {Format::fp8, plan::kChannel, kSlime}}}};

bool has_blocks(Fp8Scales scales) {
  return scales == Fp8Scales::block || scales == Fp8Scales::block_ue8m0;
}

std::string_view name_of(Fp8Scales scales) {
  if (has_blocks(scales)) {
    return scales == Fp8Scales::block ? "fp8-block" : "fp8-block,ue8m0";
  }
  return scales == Fp8Scales::channel ? "fp8-channel" : "fp8-tensor";
}

std::string scale_name(const TensorSpec& weight, Fp8Scales scales) {
  return weight.name + (has_blocks(scales) ? "_scale_inv" : "_scale");
}

/// The scales that `weight` needs. Throws if it cuts a block.
TensorSpec scale_spec(const LocalTensor& weight, Fp8Scales scales) {
  const Shape& shape = weight.spec.shape;
  if (has_blocks(scales)) {
    check_uncut(weight, plan::kFp8Block, "the FP8 blocks");
  }
  const Shape per_matrix{shape.size() == 2 ? 1 : shape[0]};
  return {scale_name(weight.spec, scales), DType::float32,
          scales == Fp8Scales::tensor ? per_matrix : in_blocks(shape, block_of(scales, shape))};
}

/// A magnitude below this counts as this, so that a block of zeros has a scale above zero.
float least_magnitude(Fp8Scales scales, DType dtype) {
  if (has_blocks(scales)) {
    return scales == Fp8Scales::block ? 1e-10F : 1e-4F;
  }
  if (dtype == DType::float16) {
    return 0x1p-24F;  // its least value above zero, since 1e-12 would round to zero
  }
  return dtype == DType::bfloat16 ? static_cast<float>(c10::BFloat16(1e-12F)) : 1e-12F;
}

at::Tensor scales_from(const at::Tensor& largest, Fp8Scales kind, DType dtype) {
  // The divisor is a tensor on the device: CUDA would multiply by a scalar's reciprocal.
  at::Tensor scales =
      largest.clamp_min(least_magnitude(kind, dtype)).div_(largest.new_full({1}, kLargestCode));
  if (kind == Fp8Scales::block_ue8m0) {
    // Up to a power of two. A logarithm would round, and differently on each device.
    constexpr std::int32_t kFraction = 0x7F'FFFF;
    scales.view(at::kInt).add_(kFraction).bitwise_and_(~kFraction);
  }
  return scales;
}

Scaling scaling_of(Fp8Scales kind) {
  if (has_blocks(kind)) {
    return Scaling::reciprocal;  // ue8m0 divides, but a power of two has an exact reciprocal
  }
  return kind == Fp8Scales::channel ? Scaling::quotient : Scaling::bfloat16_quotient;
}

void encode(const at::Tensor& weight, const at::Tensor& scales, Block block, Scaling scaling,
            const at::Tensor& codes) {
  if (host::to_fp8(weight, scales, block, scaling, codes)) {
    return;
  }
  for (const Slab& slab : slabs(weight, block.rows)) {
    const at::Tensor blocks = split_into_blocks(widened(slab.of(weight)), block);
    const at::Tensor scale = slab.of(scales, block.rows).unsqueeze(2).unsqueeze(4);
    const at::Tensor scaled =
        scaling == Scaling::reciprocal ? blocks.mul_(scale.reciprocal()) : blocks.div_(scale);
    if (scaling == Scaling::bfloat16_quotient) {
      scaled.copy_(scaled.to(at::kBFloat16));
    }
    const at::Tensor rows = scaled.clamp_(-kLargestCode, kLargestCode).flatten(3, 4).flatten(1, 2);
    slab.of(codes).copy_(rows.narrow(1, 0, slab.rows).narrow(2, 0, codes.size(2)));
  }
}

class Fp8 final : public Splittable {
 public:
  explicit Fp8(Fp8Scales kind) : kind_(kind) {}

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    const LocalTensor& weight = unquantised_weight(canonical, name_of(kind_));
    return {{weight.spec.name, DType::float8_e4m3fn, weight.spec.shape}, scale_spec(weight, kind_)};
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    const LocalTensor& local = parameter.canonical.at(0);
    const at::Tensor weight = stacked(canonical.at(0));
    // A per-tensor scale is computed from per-row maxima, to keep each step small.
    const bool per_matrix = kind_ == Fp8Scales::tensor;
    const Block block = block_of(per_matrix ? Fp8Scales::channel : kind_, local.spec.shape);

    const at::Tensor largest = largest_magnitudes(weight, block);
    if (!are_finite(largest)) {  // the only wait for a GPU
      refuse_non_finite(local, canonical[0]);
    }
    const at::Tensor scales =
        scales_from(per_matrix ? largest.amax(1, true) : largest, kind_, local.spec.dtype);
    encode(weight, scales.expand_as(largest), block, scaling_of(kind_),
           stacked(parameter.runtime.at(0)));
    parameter.runtime.at(1).copy_(scales.view_as(parameter.runtime[1]));
  }

  [[nodiscard]] std::optional<Split> split() const override {
    for (const auto& [kind, format] : kFormats) {
      if (kind == kind_) {
        return Split{format, stored_fp8_layout()};
      }
    }
    return std::nullopt;
  }

 private:
  Fp8Scales kind_;
};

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
    check_matrices(weight, name_of(*kind));
    const TensorSpec& scale = canonical[1].spec;
    const Shape expected = scale_spec(canonical.front(), *kind).shape;
    if (scale.shape != expected || !is_wide_float(scale.dtype)) {
      throw UsageError(text(scale.name, " is ", scale.dtype, scale.shape, ", but ", weight.name,
                            weight.shape, " needs floats of the shape ", expected, " for ",
                            name_of(*kind)));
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

Block block_of(Fp8Scales scales, const Shape& shape) {
  if (has_blocks(scales)) {
    return plan::kFp8Block;
  }
  return {scales == Fp8Scales::channel ? 1 : rows_of(shape), columns_of(shape)};
}

bool quantise_fp8(plan::Coding coding, const at::Tensor& weight, const at::Tensor& to) {
  const Fp8Scales kind = std::ranges::find(kFormats, coding.encoding.quantisation,
                                           &std::pair<Fp8Scales, Quantisation>::second)
                             ->first;
  const Block block = block_of(kind, weight.sizes());
  const at::Tensor largest = largest_magnitudes(weight, block);
  const at::Tensor scales = scales_from(largest, kind, coding.encoding.dtype);
  if (coding.output == plan::Coding::Output::scales) {
    to.copy_(scales);
    return are_finite(largest);
  }
  encode(weight, scales, block, scaling_of(kind), to);
  return true;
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

std::shared_ptr<const Layout> fp8_layout(Fp8Scales scales) {
  return std::make_shared<const layouts::Fp8>(scales);
}

std::shared_ptr<const Layout> stored_fp8_layout() {
  static const auto layout = std::make_shared<const layouts::StoredFp8>();
  return layout;
}

}  // namespace weightcast
