#include "layout/scales.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace weightcast::layouts {
namespace {

using Format = Quantisation::Format;
using Convention = Quantisation::Convention;
using Operation = Scales::Operation;
using kernels::CodeRule;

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

/// The powers of two that have these biased exponents. Zero gives the subnormal 2^-127.
at::Tensor powers_of(const at::Tensor& exponents) {
  return exponents.mul(kOne).clamp_min_(kOne / 2).view(at::kFloat);
}

/// `kernels::scale_from`, in ATen's operators.
Scales scales_by(const CodeRule& rule, const at::Tensor& largest) {
  const Operation operation = rule.by_reciprocal ? Operation::reciprocal : Operation::quotient;
  const at::Tensor quotients = divided(largest, rule.divisor);
  const at::Tensor exact = quotients.clamp(rule.least, rule.most);
  if (!rule.power) {
    const at::Tensor scales = rounded_to(rule.scales, exact);
    scales.masked_fill_(scales.eq(0), rule.for_zero);
    return {scales, scales, operation, rule.precision};
  }
  const CodeRule::Power& power = *rule.power;
  const at::Tensor exponents = exact.view(at::kInt).add_(power.increment);
  exponents.bitwise_right_shift_(kFractionBits).sub_(power.shift).clamp_min_(0);
  if (power.tiny > 0) {
    exponents.masked_fill_(quotients.lt(power.tiny), power.tiny_exponent);
  }
  const at::Tensor factors = powers_of(exponents.clamp_min(power.least_applied));
  return {rule.scales == DType::uint8 ? exponents : factors, factors, operation, rule.precision};
}

void set_ue8m0(CodeRule& rule) {
  rule.divisor = kLargestFp8;
  rule.least = 1e-4F / kLargestFp8;
  rule.power = {.increment = kOne - 1};
  rule.by_reciprocal = true;  // SGLang divides, but a power of two has an exact reciprocal.
}

void set_slime_fp8(CodeRule& rule, plan::Block block) {
  const bool has_blocks = block.columns != plan::Block::kAll;
  // A smaller magnitude counts as this one, so that a block of zeros has a scale above zero.
  float least = has_blocks ? 1e-10F : 1e-12F;
  if (!has_blocks && rule.weight != DType::float32) {
    least = rule.weight == DType::float16 ? limits_of(DType::float16).least
                                          : static_cast<float>(c10::BFloat16(least));
  }
  rule.divisor = kLargestFp8;
  rule.least = std::max(least / kLargestFp8, limits_of(rule.scales).least);
  rule.most = limits_of(rule.scales).most;
  rule.by_reciprocal = has_blocks;
  rule.precision = block == plan::kWholeMatrix ? DType::bfloat16 : DType::float32;
}

/// compressed-tensors computes in the weight's dtype. `half_range` is half the range of the codes.
void set_compressed_tensors(CodeRule& rule, float half_range) {
  rule.divisor = half_range;
  rule.most = limits_of(rule.scales).most;
  rule.for_zero = limits_of(rule.scales).epsilon;
  rule.precision = rule.scales == rule.weight ? rule.weight : DType::float32;
}

void set_mx(CodeRule& rule, Convention convention, std::int32_t largest_code_exponent) {
  rule.by_reciprocal = true;  // which is exact for a power of two
  if (convention == Convention::modelopt) {
    rule.divisor = kLargestFp8;
    rule.power = {.increment = kOne - 1, .tiny = std::nextafter(0x1p-127F, 1.0F)};
  } else if (convention == Convention::torchao) {
    rule.power = {.shift = largest_code_exponent, .least_applied = 1};
  } else {
    // compressed-tensors rounds the bits of the weight's own dtype, where a subnormal becomes
    // either the least normal value or zero. The scale of a zero underflows in float16, and is
    // replaced by 1.
    rule.least = limits_of(rule.weight).least_normal;
    rule.power = {.increment = kOne / 4,
                  .shift = largest_code_exponent,
                  .tiny = rule.weight == DType::float16 ? 0.75F * rule.least : 0,
                  .tiny_exponent = kExponentBias};
    rule.precision = rule.weight;
  }
}

Scales slime_int4_scales(const plan::Encoding& encoding, const at::Tensor& largest) {
  const at::Tensor scales =
      largest.mul(1.0F / 7.0F).clamp_(1e-5F, limits_of(scale_dtype_of(encoding)).most);
  return {scales, scales};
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

std::optional<CodeRule> rule_of(const plan::Encoding& encoding) {
  const auto& [format, block, convention, scale_dtype] = encoding.quantisation;
  const bool is_slime = convention == Convention::slime;
  if (format == Format::nvfp4 || (format == Format::int4 && is_slime)) {
    return std::nullopt;
  }
  CodeRule rule{.weight = encoding.dtype,
                .codes = plan::Coding{encoding, plan::Output::values}.dtype(),
                .scales = scale_dtype_of(encoding)};
  if (format == Format::mxfp8 || format == Format::mxfp4) {
    set_mx(rule, convention, format == Format::mxfp8 ? 8 : 2);
  } else if (format == Format::fp8_ue8m0) {
    set_ue8m0(rule);
  } else if (is_slime) {
    set_slime_fp8(rule, block);
  } else if (format == Format::fp8) {
    set_compressed_tensors(rule, kLargestFp8);
  } else {
    set_compressed_tensors(rule, format == Format::int8 ? 127.5F : 7.5F);
  }
  return rule;
}

Scales scales_from(const plan::Encoding& encoding, const at::Tensor& largest,
                   const at::Tensor& global_scale) {
  if (const std::optional<CodeRule> rule = rule_of(encoding)) {
    return scales_by(*rule, largest);
  }
  return encoding.quantisation.format == Format::nvfp4
             ? nvfp4_scales(encoding, largest, global_scale)
             : slime_int4_scales(encoding, largest);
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
