// Finds values that must not be served, on the host and on a GPU alike.
//
// A digest already reads every packed lane, so a filter of three operations per lane looks for any
// element at or above a limit. Only a run in which it finds one is classified element by element.
#pragma once

#include <cstdint>

#include "kernels/digest_keys.hpp"
#include "kernels/move.hpp"

namespace weightcast::kernels {

/// Adds to each element's magnitude just enough for the limit to carry into its sign bit.
struct LaneFilter {
  Lane magnitudes = 0;
  Lane addend = 0;

  /// `unit` has the lowest bit of each element of a lane.
  WEIGHTCAST_HOST_DEVICE static LaneFilter from(Lane limit, Lane sign, Lane unit) {
    return {(sign - 1) * unit, (sign - limit) * unit};
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool is_on() const { return magnitudes != 0; }
  /// The marks of many lanes may be joined with `|`.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Lane mark(Lane lane) const {
    return (lane & magnitudes) + addend;
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool suspects(Lane marks) const {
    return (marks & ~magnitudes) != 0;
  }
};

/// The limit is the least packed magnitude that is not finite in the dtype that receivers keep.
WEIGHTCAST_HOST_DEVICE inline LaneFilter filter_of(const Copy& copy) {
  if (!copy.is_scanned) {
    return {};
  }
  const bool is_kept_as_half = copy.kept == DType::float16;
  switch (copy.packed) {
    case DType::float8_e4m3fn:
      return LaneFilter::from(0x7F, 0x80, 0x0101'0101);
    case DType::float8_e5m2:
      return LaneFilter::from(0x7C, 0x80, 0x0101'0101);
    case DType::float16:
      return LaneFilter::from(Float16::kInfinity, 0x8000, 0x0001'0001);
    case DType::bfloat16:
      return LaneFilter::from(is_kept_as_half ? 0x4780 : 0x7F80, 0x8000, 0x0001'0001);
    case DType::float32: {
      const Lane limit = copy.kept == DType::bfloat16 ? 0x7F7F'8000 : Float32::kInfinity;
      return LaneFilter::from(is_kept_as_half ? 0x477F'F000 : limit, Float32::kSign, 1);
    }
    case DType::float64:  // the filter may also flag low halves, which `classify` then clears
      return LaneFilter::from(0x7FF0'0000, Float32::kSign, 1);
    default:
      return {};
  }
}

WEIGHTCAST_HOST_DEVICE inline Flaws flaws_of_magnitude(std::uint64_t magnitude,
                                                       std::uint64_t infinity) {
  if (magnitude < infinity) {
    return 0;
  }
  return magnitude == infinity ? kInfinite : kNan;
}

/// The flaws of an element that a copy holds as float32, bfloat16 or float16, and may cast twice.
template <typename Dtypes>
WEIGHTCAST_HOST_DEVICE Flaws flaws_of_castable(const Dtypes& copy, const std::byte* element) {
  Float32::Bits magnitude = 0;
  bool is_largest = false;
  with_format(copy.held, [&](auto format) {
    using Format = decltype(format);
    using Bits = Format::Bits;
    const Bits bits = load<Bits>(element);
    magnitude = Format::widen(bits) & ~Float32::kSign;
    is_largest =
        (Format::widen(static_cast<Bits>(bits + 1)) & ~Float32::kSign) == Float32::kInfinity;
  });
  if (magnitude >= Float32::kInfinity) {
    return flaws_of_magnitude(magnitude, Float32::kInfinity);
  }
  const auto round = [&](auto format) {
    magnitude = decltype(format)::widen(decltype(format)::narrow(magnitude));
  };
  with_format(copy.packed, round);
  with_format(copy.kept, round);
  if (magnitude < Float32::kInfinity) {
    return 0;
  }
  // Masks use the largest finite number to mean infinity, so overflowing it is intended.
  return is_largest ? kInfinite : kOverflow;
}

/// `Dtypes` has the members `held`, `packed` and `kept` of a Copy.
template <typename Dtypes>
WEIGHTCAST_HOST_DEVICE Flaws flaws_of_element(const Dtypes& copy, const std::byte* element) {
  switch (copy.held) {
    case DType::float8_e4m3fn:
      return (load<std::uint8_t>(element) & 0x7FU) == 0x7F ? kNan : 0;
    case DType::float8_e5m2:
      return flaws_of_magnitude(load<std::uint8_t>(element) & 0x7FU, 0x7C);
    case DType::float64:
      return flaws_of_magnitude(load<std::uint64_t>(element) << 1U >> 1U, 0x7FF0'0000'0000'0000);
    default:
      return flaws_of_castable(copy, element);
  }
}

/// The flaws of the floats from `begin` up to `end`, counted from the start of the copy's run.
WEIGHTCAST_HOST_DEVICE inline Flaws classify(const Copy& copy, std::int64_t begin,
                                             std::int64_t end) {
  Flaws flaws = 0;
  for (std::int64_t next = begin; next < end; ++next) {
    flaws |= flaws_of_element(copy, copy.origin + locate(copy, copy.first + next).bytes);
  }
  return flaws;
}

}  // namespace weightcast::kernels
