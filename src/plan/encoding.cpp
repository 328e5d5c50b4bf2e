#include "plan/encoding.hpp"

namespace weightcast::plan {

Shape in_blocks(Shape shape, Block block) {
  shape[shape.size() - 2] = divide_up(rows_of(shape), block.rows);
  shape[shape.size() - 1] = divide_up(columns_of(shape), block.columns);
  return shape;
}

Block Encoding::block() const {
  if (format == Format::fp8_channel) {
    return {1, std::int64_t{1} << 60};
  }
  return format == Format::int4 ? kInt4Group : kFp8Block;
}

bool Encoding::is_whole(const Box& box, const Box& outer) const {
  const auto is_uncut = [&](const auto& side_of, std::int64_t step) {
    const std::int64_t begin = side_of(box.offset) - side_of(outer.offset);
    const std::int64_t end = begin + side_of(box.extent);
    const bool may_be_ragged = format != Format::int4 && end == side_of(outer.extent);
    return begin % step == 0 && (end % step == 0 || may_be_ragged);
  };
  return is_uncut(rows_of, block().rows) && is_uncut(columns_of, block().columns);
}

DType Coding::dtype() const {
  if (encoding.format == Encoding::Format::int4) {
    return output == Output::values ? DType::int32 : encoding.dtype;
  }
  return output == Output::values ? DType::float8_e4m3fn : DType::float32;
}

Block Coding::step() const {
  if (output == Output::scales) {
    return encoding.block();
  }
  return encoding.format == Encoding::Format::int4 ? kInt4Word : Block();
}

}  // namespace weightcast::plan
