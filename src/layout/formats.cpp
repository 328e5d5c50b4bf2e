#include "layout/formats.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "layout/host.hpp"
#include "layout/matrices.hpp"
#include "layout/scales.hpp"

namespace weightcast::layouts {
namespace {

/// Two nibbles in each byte, the first in its low half.
at::Tensor paired(const at::Tensor& nibbles) {
  const at::Tensor bytes = nibbles.to(at::kByte);
  return bytes.slice(2, 0, {}, 2).add(bytes.slice(2, 1, {}, 2), 16).contiguous();
}

/// The nearest E2M1 codes, ties to even. It overwrites `values`.
at::Tensor fp4_codes(const at::Tensor& values, bool keeps_negative_zero) {
  const at::Tensor is_negative = keeps_negative_zero ? values.signbit() : values.lt(0);
  const at::Tensor magnitudes = values.abs_().clamp_max_(kLargestFp4);
  // Codes are 1/2 apart up to 2, then 1 apart up to 4, and then 2 apart.
  const at::Tensor codes = magnitudes.mul(2).round_();
  codes.clamp_max_(magnitudes.round().add_(2));
  codes.clamp_max_(magnitudes.mul_(0.5F).round_().add_(4));
  return codes.to(at::kByte).add_(is_negative, 8);
}

/// Returns a tensor that becomes the codes of the scaled values when it is cast to the codes'
/// dtype. It overwrites `values`.
at::Tensor codes_of(const Quantisation& quantisation, const at::Tensor& values) {
  switch (quantisation.format) {
    case Quantisation::Format::int8:
      return values.clamp_(-128, 127).round_();
    case Quantisation::Format::int4:
      // Little-endian words put the first column in the lowest nibble.
      return paired(values.clamp_(-8, 7).round_().add_(8))
          .flatten()
          .view(at::kInt)
          .view({values.size(0), values.size(1), -1});
    case Quantisation::Format::mxfp4:
    case Quantisation::Format::nvfp4:
      return paired(
          fp4_codes(values, quantisation.convention == Quantisation::Convention::torchao));
    case Quantisation::Format::fp8:
    case Quantisation::Format::fp8_ue8m0:
    case Quantisation::Format::mxfp8:
      break;
  }
  return values.clamp_(-kLargestFp8, kLargestFp8);
}

/// How the host's FP8 kernel applies these scales, if it can.
std::optional<Scaling> host_scaling(const Quantisation& quantisation, const Scales& scales) {
  // A float16 scale can saturate, and leave quotients that are too large for the kernel's rounding.
  if (scales.operation == Scales::Operation::product || scales.precision == DType::float16 ||
      quantisation.scale_dtype == DType::float16) {
    return std::nullopt;
  }
  if (scales.operation == Scales::Operation::reciprocal) {
    return Scaling::reciprocal;
  }
  return scales.precision == DType::bfloat16 ? Scaling::bfloat16_quotient : Scaling::quotient;
}

void write_codes(const Quantisation& quantisation, const at::Tensor& weight, const Scales& scales,
                 Block block, const at::Tensor& codes) {
  const at::Tensor factors = scales.factors.expand(in_blocks(weight.sizes(), block));
  const std::optional<Scaling> scaling = host_scaling(quantisation, scales);
  if (scaling && host::to_fp8(weight, factors, block, *scaling, codes)) {
    return;
  }
  for (const Slab& slab : slabs(weight, block.rows)) {
    const at::Tensor blocks = split_into_blocks(widened(slab.of(weight)), block);
    const at::Tensor factor = slab.of(factors, block.rows).unsqueeze(2).unsqueeze(4);
    if (scales.operation == Scales::Operation::quotient) {
      blocks.div_(factor);
    } else {
      blocks.mul_(scales.operation == Scales::Operation::product ? factor : factor.reciprocal());
    }
    if (scales.precision != DType::float32) {
      blocks.copy_(blocks.to(to_scalar_type(scales.precision)));
    }
    const at::Tensor rows = blocks.flatten(3, 4).flatten(1, 2).narrow(1, 0, slab.rows);
    slab.of(codes).copy_(codes_of(quantisation, rows.narrow(2, 0, weight.size(2))));
  }
}

/// Writes whichever of the codes and the scales is defined, for a stack that has several scales in
/// each matrix. Returns a scalar that is finite if every element was.
at::Tensor quantise_blocks(const plan::Encoding& encoding, const at::Tensor& weight, Block block,
                           const at::Tensor& global_scale, const at::Tensor& codes,
                           const at::Tensor& stored) {
  const Quantisation& quantisation = encoding.quantisation;
  Quantisation but_for_dtype = quantisation;
  but_for_dtype.scale_dtype.reset();
  if (but_for_dtype == kSlimeInt4 && codes.defined() && weight.is_cpu() &&
      plan::Coding{encoding, plan::Output::scales}.dtype() == encoding.dtype) {
    const at::Tensor to =
        stored.defined() ? stored : weight.new_empty(in_blocks(weight.sizes(), block));
    if (const std::optional<bool> finite = host::to_int4(weight, codes, to)) {
      return weight.new_full({}, *finite ? 0 : std::numeric_limits<float>::infinity(), at::kFloat);
    }
  }
  const at::Tensor largest = largest_magnitudes(weight, block);
  const Scales scales = scales_from(encoding, largest, global_scale);
  if (stored.defined()) {
    stored.copy_(scales.stored);
  }
  if (codes.defined()) {
    write_codes(quantisation, weight, scales, block, codes);
  }
  return largest.max();
}

/// Writes the outputs that are defined. Returns a scalar that is finite if all that it read was.
at::Tensor write_outputs(const plan::Encoding& encoding, const at::Tensor& weight,
                         const Tensors& outputs, const at::Tensor& given_largest) {
  const Quantisation& quantisation = encoding.quantisation;
  const at::Tensor& codes = outputs.at(0);
  const at::Tensor& stored = outputs.at(1);
  const auto write_reshaped = [](const at::Tensor& to, const at::Tensor& values) {
    if (to.defined()) {
      to.copy_(values.reshape(to.sizes()));
    }
  };
  at::Tensor worst = weight.new_zeros({}, at::kFloat);
  at::Tensor global_scale;
  const bool has_given_rows = quantisation.block == plan::kChannel && given_largest.defined();
  if (quantisation.needs_largest() || has_given_rows) {
    const at::Tensor each = given_largest.defined() ? given_largest : largest_of_each(weight);
    const std::int64_t rows = has_given_rows ? weight.size(1) : 1;
    const at::Tensor largest = rounded_to(encoding.dtype, each.to(weight.device()))
                                   .reshape({-1, rows, 1})
                                   .expand({weight.size(0), rows, 1});
    worst = largest.max();
    if (quantisation.block.columns == Block::kAll) {
      const Scales scales = scales_from(encoding, largest, {});
      write_reshaped(stored, scales.stored);
      if (codes.defined()) {
        write_codes(quantisation, weight, scales, {1, weight.size(2)}, codes);
      }
      return worst;
    }
    global_scale = global_scale_from(encoding, largest);
    write_reshaped(outputs.at(2), global_scale);
  }
  if (!codes.defined() && !stored.defined()) {
    return worst;
  }
  const Block block{quantisation.block.rows, std::min(quantisation.block.columns, weight.size(2))};
  // These slabs bound the temporaries that have an element for each block.
  for (const Slab& slab : slabs(weight, block.rows, block.rows * block.columns)) {
    const auto part_of = [&](const at::Tensor& output, std::int64_t row_step) {
      return output.defined() ? slab.of(stacked(output), row_step) : output;
    };
    const at::Tensor global = global_scale.defined()
                                  ? global_scale.narrow(0, slab.first_matrix, slab.matrices)
                                  : global_scale;
    worst = worst.maximum(quantise_blocks(encoding, slab.of(weight), block, global,
                                          part_of(codes, 1), part_of(stored, block.rows)));
  }
  return worst;
}

}  // namespace

bool quantise(plan::Coding coding, const at::Tensor& weight, const at::Tensor& to,
              const at::Tensor& largest) {
  Tensors outputs(coding.encoding.outputs().size());
  outputs.at(static_cast<std::size_t>(coding.output)) = stacked(to);
  const at::Tensor worst = write_outputs(coding.encoding, stacked(weight), outputs, largest);
  return coding.output == plan::Output::values || are_finite(worst);
}

bool quantise_all(const plan::Encoding& encoding, const at::Tensor& weight, Tensors outputs,
                  const at::Tensor& largest) {
  outputs.at(0) = stacked(outputs.at(0));
  return are_finite(write_outputs(encoding, stacked(weight), outputs, largest));
}

at::Tensor largest_of_each(const at::Tensor& weight) {
  return largest_magnitudes(stacked(weight), {1, weight.size(-1)}).amax({1, 2});
}

}  // namespace weightcast::layouts
