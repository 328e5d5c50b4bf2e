#include "layout/scales.hpp"

#include <limits>

namespace weightcast::layouts {
namespace {

using Format = Quantisation::Format;
using Convention = Quantisation::Convention;
using Operation = Scales::Operation;

// The fields of a float32. Logarithms would round, and differently on each device.
constexpr std::int32_t kFractionBits = 23;
constexpr std::int32_t kOne = 1 << kFractionBits;  ///< one step of the exponent
constexpr std::int32_t kExponentBias = 127;

struct FloatLimits {
  float least;  ///< above zero
  float least_normal;
  float epsilon;
  float most;
};

template <typename Float>
FloatLimits limits_of() {
  using Limits = std::numeric_limits<Float>;
  return {Limits::denorm_min(), Limits::min(), Limits::epsilon(), Limits::max()};
}

FloatLimits limits_of(DType dtype) {
  if (dtype == DType::float32) {
    return limits_of<float>();
  }
  return dtype == DType::float16 ? limits_of<c10::Half>() : limits_of<c10::BFloat16>();
}

DType scale_dtype_of(const plan::Encoding& encoding) {
  return plan::Coding{encoding, plan::Output::scales}.dtype();
}

/// The divisor is a tensor on the device, because CUDA would multiply by a scalar's reciprocal.
at::Tensor divided(const at::Tensor& values, float divisor) {
  return values.div(values.new_full({1}, divisor));
}

/// The biased exponents of `values`, after `increment` has been added to their bits.
at::Tensor exponents_of(const at::Tensor& values, std::int32_t increment) {
  return values.view(at::kInt).add(increment).bitwise_right_shift_(kFractionBits);
}

/// The powers of two that have these biased exponents. Zero gives the subnormal 2^-127.
at::Tensor powers_of(const at::Tensor& exponents) {
  return exponents.mul(kOne).clamp_min_(kOne / 2).view(at::kFloat);
}

Scales ue8m0_scales(const at::Tensor& largest) {
  const at::Tensor exact = divided(largest.clamp_min(1e-4F), kLargestFp8);
  const at::Tensor scales = powers_of(exponents_of(exact, kOne - 1));
  // SGLang divides, but a power of two has an exact reciprocal.
  return {scales, scales, Operation::reciprocal};
}

Scales slime_fp8_scales(const plan::Encoding& encoding, const at::Tensor& largest) {
  const plan::Block block = encoding.quantisation.block;
  const bool has_blocks = block.columns != plan::Block::kAll;
  // A smaller magnitude counts as this one, so that a block of zeros has a scale above zero.
  float least = has_blocks ? 1e-10F : 1e-12F;
  if (!has_blocks && encoding.dtype != DType::float32) {
    least = encoding.dtype == DType::float16 ? limits_of(DType::float16).least
                                             : static_cast<float>(c10::BFloat16(least));
  }
  const DType dtype = scale_dtype_of(encoding);
  const FloatLimits limits = limits_of(dtype);
  const at::Tensor scales = rounded_to(
      dtype, divided(largest.clamp_min(least), kLargestFp8).clamp_(limits.least, limits.most));
  return {scales, scales, has_blocks ? Operation::reciprocal : Operation::quotient,
          block == plan::kWholeMatrix ? DType::bfloat16 : DType::float32};
}

Scales slime_int4_scales(const plan::Encoding& encoding, const at::Tensor& largest) {
  const at::Tensor scales =
      largest.mul(1.0F / 7.0F).clamp_(1e-5F, limits_of(scale_dtype_of(encoding)).most);
  return {scales, scales};
}

/// compressed-tensors computes in the weight's dtype. `half_range` is half the range of the codes.
Scales compressed_tensors_scales(const plan::Encoding& encoding, const at::Tensor& largest,
                                 float half_range) {
  const DType dtype = scale_dtype_of(encoding);
  const FloatLimits limits = limits_of(dtype);
  at::Tensor scales = rounded_to(dtype, divided(largest, half_range).clamp_max_(limits.most));
  scales.masked_fill_(scales.eq(0), limits.epsilon);
  return {scales, scales, Operation::quotient, dtype == encoding.dtype ? dtype : DType::float32};
}

Scales mx_scales(const plan::Encoding& encoding, const at::Tensor& largest) {
  const Convention convention = encoding.quantisation.convention;
  if (convention == Convention::modelopt) {
    const at::Tensor exact = divided(largest, kLargestFp8);
    const at::Tensor exponents = exponents_of(exact, kOne - 1).masked_fill_(exact.le(0x1p-127F), 0);
    return {exponents, powers_of(exponents)};
  }
  const std::int32_t largest_code_exponent = encoding.quantisation.format == Format::mxfp8 ? 8 : 2;
  if (convention == Convention::torchao) {
    const at::Tensor exponents = exponents_of(largest, 0).sub_(largest_code_exponent).clamp_min_(0);
    return {exponents, powers_of(exponents.clamp_min(1))};
  }
  // compressed-tensors rounds the bits of the weight's own dtype, where a subnormal becomes either
  // the least normal value or zero. The scale of a zero underflows in float16, and is replaced
  // by 1.
  const float least_normal = limits_of(encoding.dtype).least_normal;
  at::Tensor exponents = exponents_of(largest.clamp_min(least_normal), kOne / 4)
                             .sub_(largest_code_exponent)
                             .clamp_min_(0);
  if (encoding.dtype == DType::float16) {
    exponents.masked_fill_(largest.lt(0.75F * least_normal), kExponentBias);
  }
  return {exponents, powers_of(exponents), Operation::quotient, encoding.dtype};
}

Scales nvfp4_scales(const plan::Encoding& encoding, const at::Tensor& largest,
                    const at::Tensor& global) {
  const auto to_fp8 = [](const at::Tensor& exact, float least) {
    return rounded_to(DType::float8_e4m3fn, exact.clamp(least, kLargestFp8));
  };
  const Convention convention = encoding.quantisation.convention;
  if (convention == Convention::modelopt) {
    at::Tensor exact = largest.div(global.mul(kLargestFp4));
    const at::Tensor scales = to_fp8(exact.masked_fill_(exact.eq(0), 1), 0x1p-9F);
    return {scales, scales.mul(global)};
  }
  const at::Tensor unscaled = divided(largest, kLargestFp4);
  if (convention == Convention::torchao) {
    const at::Tensor scales = to_fp8(unscaled.div(global), 0x1p-6F);
    return {scales, global.reciprocal().div(scales), Operation::product};
  }
  at::Tensor scales = to_fp8(rounded_to(encoding.dtype, unscaled).mul(global), 0);
  scales.masked_fill_(scales.eq(0), 0.125F);
  return {scales, scales.div(global)};
}

}  // namespace

Scales scales_from(const plan::Encoding& encoding, const at::Tensor& largest,
                   const at::Tensor& global_scale) {
  const bool is_slime = encoding.quantisation.convention == Convention::slime;
  switch (encoding.quantisation.format) {
    case Format::fp8:
      return is_slime ? slime_fp8_scales(encoding, largest)
                      : compressed_tensors_scales(encoding, largest, kLargestFp8);
    case Format::fp8_ue8m0:
      return ue8m0_scales(largest);
    case Format::int8:
      return compressed_tensors_scales(encoding, largest, 127.5F);
    case Format::int4:
      return is_slime ? slime_int4_scales(encoding, largest)
                      : compressed_tensors_scales(encoding, largest, 7.5F);
    case Format::mxfp8:
    case Format::mxfp4:
      return mx_scales(encoding, largest);
    case Format::nvfp4:
      break;
  }
  return nvfp4_scales(encoding, largest, global_scale);
}

at::Tensor global_scale_from(const plan::Encoding& encoding, const at::Tensor& largest) {
  constexpr float kRange = kLargestFp8 * kLargestFp4;
  if (encoding.quantisation.convention != Convention::compressed_tensors) {
    // Below this bound the libraries' own arithmetic overflows, and gives NaN for a matrix of
    // zeros.
    return divided(largest, kRange).clamp_min_(0x1p-120F);
  }
  const DType dtype = encoding.dtype;
  const at::Tensor reciprocal = largest.clamp_min(limits_of(dtype).least_normal).reciprocal_();
  at::Tensor scale = rounded_to(dtype, rounded_to(dtype, reciprocal).mul(kRange));
  return scale.masked_fill_(scale.isinf(), 1);
}

at::Tensor rounded_to(DType dtype, const at::Tensor& values) {
  return values.to(to_scalar_type(dtype)).to(at::kFloat);
}

}  // namespace weightcast::layouts
