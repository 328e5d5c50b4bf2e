// The index arithmetic and the loops of a copy, written once for the host and the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "kernels/copy.hpp"
#include "kernels/floats.hpp"

namespace weightcast::kernels {

WEIGHTCAST_HOST_DEVICE inline std::int64_t least(std::int64_t a, std::int64_t b) {
  return a < b ? a : b;
}

/// Evenly spaced elements.
struct Row {
  std::byte* start;
  std::int64_t stride;  ///< in bytes
  DType dtype;
};

// A GPU's tensors are aligned to their elements. The host's need not be, in a mapped file.
template <typename Bits>
WEIGHTCAST_HOST_DEVICE Bits load(const std::byte* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Bits*>(from);
#else
  Bits bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
#endif
}

template <typename Bits>
WEIGHTCAST_HOST_DEVICE void store(std::byte* to, Bits bits) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Bits*>(to) = bits;
#else
  std::memcpy(to, &bits, sizeof bits);
#endif
}

template <typename Bits>
WEIGHTCAST_HOST_DEVICE void copy_row(Row to, Row from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    store(to.start + (i * to.stride), load<Bits>(from.start + (i * from.stride)));
  }
}

template <typename To, typename From>
WEIGHTCAST_HOST_DEVICE void cast_row(Row to, Row from, std::int64_t count) {
  const auto loop = [&](std::int64_t to_stride, std::int64_t from_stride) {
    for (std::int64_t i = 0; i < count; ++i) {
      const auto bits = load<typename From::Bits>(from.start + (i * from_stride));
      store(to.start + (i * to_stride), To::narrow(From::widen(bits)));
    }
  };
  constexpr std::int64_t kToSize = sizeof(typename To::Bits);
  constexpr std::int64_t kFromSize = sizeof(typename From::Bits);
  if (to.stride == kToSize && from.stride == kFromSize) {
    loop(kToSize, kFromSize);  // Constant strides let the compiler vectorise.
  } else {
    loop(to.stride, from.stride);
  }
}

template <typename Visitor>
WEIGHTCAST_HOST_DEVICE void with_format(DType dtype, Visitor visit) {
  if (dtype == DType::float32) {
    visit(Float32{});
  } else if (dtype == DType::bfloat16) {
    visit(BFloat16{});
  } else {
    visit(Float16{});
  }
}

/// `Dense::copy(to, from, bytes)` moves what needs neither a stride nor a cast.
template <typename Dense>
WEIGHTCAST_HOST_DEVICE void move_row(Row to, Row from, std::int64_t count, std::int64_t size) {
  if (to.dtype != from.dtype) {
    with_format(to.dtype, [&](auto target) {
      with_format(from.dtype, [&](auto source) {
        cast_row<decltype(target), decltype(source)>(to, from, count);
      });
    });
  } else if (to.stride == size && from.stride == size) {
    Dense::copy(to.start, from.start, count * size);
  } else if (size == 1) {
    copy_row<std::uint8_t>(to, from, count);
  } else if (size == 2) {
    copy_row<std::uint16_t>(to, from, count);
  } else if (size == 4) {
    copy_row<std::uint32_t>(to, from, count);
  } else {
    copy_row<std::uint64_t>(to, from, count);
  }
}

/// Whether the tensor holds each row just as a bucket would.
WEIGHTCAST_HOST_DEVICE inline bool rows_are_packed(const Copy& copy) {
  return copy.held == copy.packed && copy.stride[0] == copy.packed_size;
}

/// Whether an element is nearer to the one below it than to the next in its row.
inline bool is_transposed(const Copy& copy) {
  return copy.dims > 1 && std::abs(copy.stride[1]) < std::abs(copy.stride[0]);
}

struct Place {
  std::int64_t bytes;   ///< from the box's first element
  std::int64_t column;  ///< in its row
};

/// Finds a box's element. The outermost dimension costs no division, so a dense box costs none.
WEIGHTCAST_HOST_DEVICE inline Place locate(const Copy& copy, std::int64_t element) {
  Place place{.bytes = 0, .column = 0};
  for (std::size_t dim = 0; dim < copy.dims; ++dim) {
    const std::int64_t outer = dim + 1 == copy.dims ? 0 : element / copy.extent[dim];
    const std::int64_t index = element - (outer * copy.extent[dim]);
    place.bytes += index * copy.stride[dim];
    place.column = dim == 0 ? index : place.column;
    element = outer;
  }
  return place;
}

/// Moves the elements from `begin` up to `end`, counted from the start of the copy's run. `bytes`
/// is where the first of them is packed.
template <typename Dense>
WEIGHTCAST_HOST_DEVICE void move_elements(Direction direction, const Copy& copy, std::int64_t begin,
                                          std::int64_t end, std::byte* bytes) {
  const std::int64_t size = copy.packed_size;
  const bool packing = direction == Direction::pack;
  for (std::int64_t next = begin; next < end;) {
    const Place place = locate(copy, copy.first + next);
    const std::int64_t count = least(copy.extent[0] - place.column, end - next);
    const Row held{copy.origin + place.bytes, copy.stride[0], copy.held};
    const Row packed{bytes + ((next - begin) * size), size, copy.packed};
    move_row<Dense>(packing ? packed : held, packing ? held : packed, count, size);
    next += count;
  }
}

}  // namespace weightcast::kernels
