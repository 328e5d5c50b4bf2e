#include "kernels/copy.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "base/text.hpp"
#include "kernels/move.hpp"
#include "weightcast/error.hpp"

namespace weightcast::kernels {
namespace {

static_assert(std::is_trivially_copyable_v<Copy>);

struct Memcpy {
  static void copy(std::byte* to, const std::byte* from, std::int64_t bytes) {
    std::memcpy(to, from, static_cast<std::size_t>(bytes));
  }
};

bool castable(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
}

void check(const Shape& strides, DType held, DType packed, const Run& run) {
  if (!convertible(held, packed)) {
    throw UsageError(text("cannot cast between ", held, " and ", packed,
                          "; casts are among float32, bfloat16 and float16"));
  }
  if (strides.size() != run.extent.size() || run.first < 0 || run.count < 1 ||
      run.count > run.extent.elements() - run.first || run.offset < 0 ||
      run.offset % kAlignment != 0) {
    throw UsageError(text("cannot copy ", run.count, " elements, from element ", run.first,
                          " of a box of ", run.extent, " with strides ", strides, ", to byte ",
                          run.offset, " of a bucket"));
  }
}

void move_part(Direction direction, const Copy& copy, std::byte* bucket, std::int64_t begin,
               std::int64_t end) {
  move_elements<Memcpy>(direction, copy, begin, end,
                        bucket + copy.offset + (begin * copy.packed_size));
}

/// Whether an element is nearer to the one below it than to the next in its row.
bool transposed(const Copy& copy) {
  return copy.dims > 1 && std::abs(copy.stride[1]) < std::abs(copy.stride[0]) &&
         copy.stride[1] != 0;
}

/// Whole rows of a transposed tensor would use one element of each cache line that they fetch.
void move_in_tiles(Direction direction, const Copy& copy, std::byte* bucket) {
  constexpr std::int64_t kTile = 64;
  const std::int64_t width = copy.extent[0];
  for (std::int64_t band = -(copy.first % width); band < copy.count; band += kTile * width) {
    const std::int64_t band_end = std::min(band + (kTile * width), copy.count);
    for (std::int64_t column = 0; column < width; column += kTile) {
      const std::int64_t columns = std::min(kTile, width - column);
      for (std::int64_t begin = band + column; begin < band_end; begin += width) {
        move_part(direction, copy, bucket, std::max<std::int64_t>(begin, 0),
                  std::min(begin + columns, copy.count));
      }
    }
  }
}

void move_all(Direction direction, std::span<const Copy> copies, std::byte* bucket) {
  for (const Copy& copy : copies) {
    if (transposed(copy) && copy.count > copy.extent[0]) {
      move_in_tiles(direction, copy, bucket);
    } else {
      move_part(direction, copy, bucket, 0, copy.count);
    }
  }
}

}  // namespace

Copy make_copy(std::byte* origin, const Shape& strides, DType held, DType packed, const Run& run) {
  check(strides, held, packed, run);
  Copy copy{.origin = origin,
            .first = run.first,
            .count = run.count,
            .offset = run.offset,
            .extent = {1},
            .stride = {size_of(held)},
            .dims = 1,
            .packed_size = static_cast<std::uint8_t>(size_of(packed)),
            .held = held,
            .packed = packed};
  for (std::size_t dim = strides.size(); dim-- > 0;) {
    const std::int64_t extent = run.extent[dim];
    const std::int64_t stride = strides[dim] * size_of(held);
    const std::size_t last = copy.dims - 1U;
    if (extent == 1 || stride == copy.extent[last] * copy.stride[last]) {
      copy.extent[last] *= extent;
    } else {
      const std::size_t next = copy.extent[last] == 1 ? last : copy.dims++;
      copy.extent[next] = extent;
      copy.stride[next] = stride;
    }
  }
  return copy;
}

bool convertible(DType from, DType to) { return from == to || (castable(from) && castable(to)); }

void pack(std::span<const Copy> copies, std::byte* bucket) {
  move_all(Direction::pack, copies, bucket);
}

void unpack(std::span<const Copy> copies, const std::byte* bucket) {
  // Unpacking shares its loops with packing, and only reads the bucket.
  move_all(Direction::unpack, copies, const_cast<std::byte*>(bucket));
}

}  // namespace weightcast::kernels
