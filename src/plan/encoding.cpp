#include "plan/encoding.hpp"

#include <algorithm>
#include <array>
#include <ostream>
#include <string>
#include <string_view>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

using Format = Quantisation::Format;
using Convention = Quantisation::Convention;

struct FormatFacts {
  std::string_view name;
  DType codes;
  std::int64_t codes_per_element;
  std::optional<plan::Block> only_block;
  std::optional<DType> only_scale_dtype;
};

// In the order of the enumeration.
constexpr auto kFormatFacts = std::to_array<FormatFacts>({
    {"fp8", DType::float8_e4m3fn, 1, std::nullopt, std::nullopt},
    {"fp8_ue8m0", DType::float8_e4m3fn, 1, std::nullopt, DType::float32},
    {"int8", DType::int8, 1, std::nullopt, std::nullopt},
    {"int4", DType::int32, plan::kInt4Word.columns, std::nullopt, std::nullopt},
    {"mxfp8", DType::float8_e4m3fn, 1, plan::kMxGroup, DType::uint8},
    {"mxfp4", DType::uint8, 2, plan::kMxGroup, DType::uint8},
    {"nvfp4", DType::uint8, 2, plan::kNvfp4Group, DType::float8_e4m3fn},
});
constexpr auto kConventionNames =
    std::to_array<std::string_view>({"compressed_tensors", "slime", "modelopt", "torchao"});

/// A longer side is a mistake, and would make the quantiser pad a matrix to a huge size.
constexpr std::int64_t kMaxBlockSide = std::int64_t{1} << 16;

const FormatFacts& facts_of(Format format) {
  return kFormatFacts.at(static_cast<std::size_t>(format));
}

bool is_fp8(Format format) { return format == Format::fp8 || format == Format::fp8_ue8m0; }

bool defines(Convention convention, Format format) {
  switch (convention) {
    case Convention::compressed_tensors:
      return format != Format::fp8_ue8m0;
    case Convention::slime:
      return is_fp8(format) || format == Format::int4;
    case Convention::modelopt:
      return format == Format::mxfp8 || format == Format::nvfp4;
    case Convention::torchao:
      break;
  }
  return facts_of(format).only_block.has_value();
}

std::string block_text(plan::Block block) {
  const auto side = [](std::int64_t size) {
    return size == plan::Block::kAll ? "all" : text(size);
  };
  return text(side(block.rows), " x ", side(block.columns));
}

void check_convention(const Quantisation& it) {
  if (defines(it.convention, it.format)) {
    return;
  }
  std::string others;
  for (std::size_t index = 0; index < kConventionNames.size(); ++index) {
    if (defines(static_cast<Convention>(index), it.format)) {
      others += text(others.empty() ? "" : " or ", kConventionNames.at(index));
    }
  }
  throw UsageError(text(facts_of(it.format).name, " has no convention ",
                        kConventionNames.at(static_cast<std::size_t>(it.convention)), "; use ",
                        others));
}

void check_block(const Quantisation& it) {
  const FormatFacts& facts = facts_of(it.format);
  const auto require = [&](bool holds, const auto&... remedy) {
    if (!holds) {
      throw UsageError(
          text(facts.name, " cannot have blocks of ", block_text(it.block), "; use ", remedy...));
    }
  };
  const auto is_bounded = [](std::int64_t side) { return side >= 1 && side <= kMaxBlockSide; };
  if (facts.only_block) {
    require(it.block == *facts.only_block, block_text(*facts.only_block));
  }
  if (it.block == plan::kChannel ||
      (it.block == plan::kWholeMatrix && facts.codes_per_element == 1)) {
    return;
  }
  require(is_fp8(it.format) || it.block.rows == 1, "blocks of one row");
  require(is_bounded(it.block.rows) && is_bounded(it.block.columns), "sides from 1 to ",
          kMaxBlockSide, ", or one scale for each row");
  require(it.block.columns % facts.codes_per_element == 0, "a multiple of ",
          facts.codes_per_element, " columns");
}

std::string_view suffix_of(const Quantisation& it, plan::Output output) {
  const bool is_nvidia =
      it.convention == Convention::modelopt || it.convention == Convention::torchao;
  switch (output) {
    case plan::Output::values:
      return facts_of(it.format).codes_per_element > 1 && !is_nvidia ? "_packed" : "";
    case plan::Output::scales: {
      const bool has_blocks = is_fp8(it.format) && it.block.columns != plan::Block::kAll;
      return it.convention == Convention::slime && has_blocks ? "_scale_inv" : "_scale";
    }
    case plan::Output::global_scale:
      break;
  }
  return is_nvidia ? "_scale_2" : "_global_scale";
}

}  // namespace

void Quantisation::check() const {
  check_convention(*this);
  check_block(*this);
  const std::optional<DType> only = facts_of(format).only_scale_dtype;
  if (scale_dtype && (only ? scale_dtype != only : !is_wide_float(*scale_dtype))) {
    throw UsageError(text(facts_of(format).name, " cannot store its scales as ", *scale_dtype,
                          "; use ", only ? text(*only) : "bfloat16, float16 or float32"));
  }
}

bool Quantisation::needs_largest() const {
  return format == Format::nvfp4 || block == plan::kWholeMatrix;
}

std::vector<TensorSpec> Quantisation::outputs(const TensorSpec& weight) const {
  check();
  const auto& [name, dtype, shape] = weight;
  if (!is_wide_float(dtype)) {
    throw UsageError(
        text(name, " is ", dtype, ", which ", *this, " cannot take; load it as bfloat16"));
  }
  if (shape.size() < 2 || shape.size() > 3 || *std::ranges::min_element(shape) <= 0) {
    throw UsageError(text(name, " has the shape ", shape, ", but ", *this,
                          " takes a matrix or a stack of them, with at least one element"));
  }
  const plan::Encoding encoding{*this, dtype};
  const std::int64_t multiple =
      encoding.may_be_ragged() ? facts_of(format).codes_per_element : block.columns;
  if (plan::columns_of(shape) % multiple != 0) {
    throw UsageError(text(name, shape, " has ", plan::columns_of(shape), " columns, but ", *this,
                          " needs a multiple of ", multiple, "; use another layout"));
  }
  const Shape per_matrix{shape.size() == 2 ? 1 : shape[0]};
  std::vector<TensorSpec> specs;
  for (const plan::Output output : encoding.outputs()) {
    const plan::Coding coding{encoding, output};
    specs.push_back({text(name, suffix_of(*this, output)), coding.dtype(),
                     coding.is_per_matrix() ? per_matrix : plan::in_blocks(shape, coding.step())});
  }
  return specs;
}

std::ostream& operator<<(std::ostream& out, const Quantisation& quantisation) {
  const Format format = quantisation.format;
  if (!is_fp8(format)) {
    return out << facts_of(format).name;
  }
  if (quantisation.block.columns != plan::Block::kAll) {
    out << "fp8-block";
  } else {
    out << (quantisation.block == plan::kChannel ? "fp8-channel" : "fp8-tensor");
  }
  return out << (format == Format::fp8_ue8m0 ? ",ue8m0" : "");
}

namespace plan {

Shape in_blocks(Shape shape, Block block) {
  shape[shape.size() - 2] = divide_up(rows_of(shape), block.rows);
  shape[shape.size() - 1] = divide_up(columns_of(shape), block.columns);
  return shape;
}

std::vector<Output> Encoding::outputs() const {
  if (quantisation.format == Format::nvfp4) {
    return {Output::values, Output::scales, Output::global_scale};
  }
  return {Output::values, Output::scales};
}

Block Encoding::block() const {
  return quantisation.block == kWholeMatrix ? Block() : quantisation.block;
}

bool Encoding::may_be_ragged() const {
  return is_fp8(quantisation.format) || quantisation.block.columns == Block::kAll;
}

bool Encoding::is_whole(const Box& box, const Box& outer) const {
  const auto is_uncut = [&](const auto& side_of, std::int64_t step) {
    const std::int64_t begin = side_of(box.offset) - side_of(outer.offset);
    const std::int64_t end = begin + side_of(box.extent);
    const bool is_last = may_be_ragged() && end == side_of(outer.extent);
    return begin % step == 0 && (end % step == 0 || is_last);
  };
  return is_uncut(rows_of, block().rows) && is_uncut(columns_of, block().columns);
}

DType Coding::dtype() const {
  const Quantisation& it = encoding.quantisation;
  const FormatFacts& facts = facts_of(it.format);
  if (output != Output::scales) {
    return output == Output::values ? facts.codes : DType::float32;
  }
  const bool is_slime_fp8 = it.format == Format::fp8 && it.convention == Convention::slime;
  return facts.only_scale_dtype.value_or(
      it.scale_dtype.value_or(is_slime_fp8 ? DType::float32 : encoding.dtype));
}

Block Coding::step() const {
  if (output == Output::values) {
    return {1, facts_of(encoding.quantisation.format).codes_per_element};
  }
  return output == Output::scales ? encoding.quantisation.block : kWholeMatrix;
}

}  // namespace plan
}  // namespace weightcast
