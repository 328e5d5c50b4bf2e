#include "kernels/copy.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <type_traits>

#include "base/limits.hpp"
#include "base/tensor.hpp"
#include "base/text.hpp"
#include "kernels/digest.hpp"
#include "kernels/dot.hpp"
#include "kernels/move.hpp"
#include "weightcast/error.hpp"

namespace weightcast::kernels {
namespace {

static_assert(std::is_trivially_copyable_v<Copy>);

constexpr std::int64_t kTile = 64;

struct Memcpy {
  static void copy(std::byte* to, const std::byte* from, std::int64_t bytes) {
    std::memcpy(to, from, static_cast<std::size_t>(bytes));
  }
};

void check(const Shape& strides, DType held, DType packed, const Run& run) {
  if (!convertible(held, packed)) {
    throw UsageError(text("cannot cast between ", held, " and ", packed,
                          "; casts are among float32, bfloat16 and float16"));
  }
  if (strides.size() != run.extent.size() || run.first < 0 || run.count < 1 ||
      run.count > run.extent.elements() - run.first || run.offset < 0 ||
      run.offset % kRunAlignment != 0) {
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

/// Moves up to `kTile` whole rows of one transposed matrix. They pass through a tile that stays in
/// the cache, so that the bucket is read or written along rows, and the tensor along columns.
void move_band(Direction direction, const Copy& copy, std::byte* bucket, std::int64_t begin,
               std::int64_t rows) {
  std::array<std::byte, kTile * kTile * sizeof(std::uint64_t)> tile;
  const bool packing = direction == Direction::pack;
  const std::int64_t size = copy.packed_size;
  const std::int64_t width = copy.extent[0];
  std::byte* const corner = copy.origin + locate(copy, copy.first + begin).bytes;

  for (std::int64_t left = 0; left < width; left += kTile) {
    const std::int64_t columns = std::min(kTile, width - left);
    const auto exchange_with_bucket = [&] {
      for (std::int64_t row = 0; row < rows; ++row) {
        std::byte* packed = bucket + copy.offset + ((begin + (row * width) + left) * size);
        std::byte* tiled = &tile[row * kTile * size];
        Memcpy::copy(packing ? packed : tiled, packing ? tiled : packed, columns * size);
      }
    };
    if (!packing) {
      exchange_with_bucket();
    }
    for (std::int64_t column = 0; column < columns; ++column) {
      const Row held{corner + ((left + column) * copy.stride[0]), copy.stride[1], copy.held};
      const Row tiled{&tile[column * size], kTile * size, copy.packed};
      move_row<Memcpy>(packing ? tiled : held, packing ? held : tiled, rows, size);
    }
    if (packing) {
      exchange_with_bucket();
    }
  }
}

void move_transposed(Direction direction, const Copy& copy, std::byte* bucket) {
  const std::int64_t width = copy.extent[0];
  const std::int64_t height = copy.extent[1];
  const std::int64_t head = std::min((width - (copy.first % width)) % width, copy.count);
  move_part(direction, copy, bucket, 0, head);
  std::int64_t begin = head;
  while (copy.count - begin >= width) {
    const std::int64_t row = (copy.first + begin) / width % height;
    const std::int64_t rows = std::min({kTile, height - row, (copy.count - begin) / width});
    move_band(direction, copy, bucket, begin, rows);
    begin += rows * width;
  }
  move_part(direction, copy, bucket, begin, copy.count);
}

void move_all(Direction direction, std::span<const Copy> copies, std::byte* bucket,
              std::span<std::uint64_t> digests, Stores stores) {
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const Copy& copy = copies[i];
    std::optional<std::uint64_t> taken;
    if (contiguous_run(copy) == bucket + copy.offset) {
      // The bucket is the tensor's own memory.
    } else if (has_long_rows(copy) && (stores == Stores::streamed || !digests.empty())) {
      taken = move_and_digest(direction, copy, bucket, stores);
    } else if (is_transposed(copy)) {
      move_transposed(direction, copy, bucket);
    } else {
      move_part(direction, copy, bucket, 0, copy.count);
    }
    if (!digests.empty()) {
      digests[i] = taken ? *taken : digest(as_packed(copy, bucket));
    }
  }
  finish_streaming();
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

Copy as_packed(const Copy& copy, std::byte* bucket) {
  // The box's first element may be in an earlier bucket, so its address is never dereferenced.
  const std::uintptr_t origin =
      std::bit_cast<std::uintptr_t>(bucket + copy.offset) - (copy.first * copy.packed_size);
  return make_copy(std::bit_cast<std::byte*>(origin), {1}, copy.packed, copy.packed,
                   {{copy.first + copy.count}, copy.first, copy.count, copy.offset});
}

std::byte* contiguous_run(const Copy& copy) {
  const Place place = locate(copy, copy.first);
  const bool is_in_one_row = place.column + copy.count <= copy.extent[0];
  return rows_are_packed(copy) && is_in_one_row ? copy.origin + place.bytes : nullptr;
}

bool convertible(DType from, DType to) {
  return from == to || (is_wide_float(from) && is_wide_float(to));
}

void pack(std::span<const Copy> copies, std::byte* bucket, std::span<std::uint64_t> digests,
          Stores stores) {
  move_all(Direction::pack, copies, bucket, digests, stores);
}

void unpack(std::span<const Copy> copies, const std::byte* bucket,
            std::span<std::uint64_t> digests) {
  // Unpacking shares its loops with packing, and only reads the bucket.
  move_all(Direction::unpack, copies, const_cast<std::byte*>(bucket), digests, Stores::streamed);
}

}  // namespace weightcast::kernels
