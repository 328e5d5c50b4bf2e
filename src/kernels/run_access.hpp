// How a GPU thread reads and writes the elements of a run in their tensor, a packed word at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/move.hpp"
#include "kernels/tiled_run.hpp"

namespace weightcast::kernels {

/// The format of elements that a copy does not cast.
template <typename Unsigned>
struct Verbatim {
  using Bits = Unsigned;
};

template <typename To, typename From>
WEIGHTCAST_HOST_DEVICE To::Bits cast_bits(typename From::Bits bits) {
  if constexpr (std::is_same_v<To, From>) {
    return bits;
  } else {
    return To::narrow(From::widen(bits));
  }
}

/// Calls `visit(held, packed)` with the formats of a run that casts.
template <typename Visitor>
WEIGHTCAST_HOST_DEVICE void with_cast(const RunHead& run, Visitor visit) {
  with_format(run.held, [&](auto held) {
    with_format(run.packed, [&](auto packed) {
      if constexpr (!std::is_same_v<decltype(held), decltype(packed)>) {
        visit(held, packed);
      }
    });
  });
}

/// The same for any run.
template <typename Visitor>
WEIGHTCAST_HOST_DEVICE void with_formats(const RunHead& run, Visitor visit) {
  if (run.held != run.packed) {
    with_cast(run, visit);
  } else if (run.per_word == 8) {
    visit(Verbatim<std::uint16_t>(), Verbatim<std::uint16_t>());
  } else if (run.per_word == 16) {
    visit(Verbatim<std::uint8_t>(), Verbatim<std::uint8_t>());
  } else if (run.per_word == 4) {
    visit(Verbatim<std::uint32_t>(), Verbatim<std::uint32_t>());
  } else {
    visit(Verbatim<std::uint64_t>(), Verbatim<std::uint64_t>());
  }
}

template <typename Packed>
inline constexpr std::uint32_t kPerWord = kWordBytes / sizeof(typename Packed::Bits);

/// The elements of one packed word, in another format.
template <typename Format, typename Packed>
using WordIn = Vector<kPerWord<Packed> * sizeof(typename Format::Bits)>;

template <typename To, typename From, typename Packed>
WEIGHTCAST_HOST_DEVICE WordIn<To, Packed> cast_word(const WordIn<From, Packed>& from) {
  WordIn<To, Packed> to{};
  WEIGHTCAST_UNROLL_BY(kPerWord<Packed>)
  for (std::uint32_t i = 0; i < kPerWord<Packed>; ++i) {
    to.set(i, cast_bits<To, From>(from.template get<typename From::Bits>(i)));
  }
  return to;
}

/// A word as one number, for loops that the compiler cannot unroll: shifts stand in for indices.
__extension__ using WordBits = unsigned __int128;

/// Elements are counted from the start of the run.
class RunAccess {
 public:
  struct Spot {
    std::byte* address;
    std::uint32_t left_in_row;  ///< elements, this one included
  };

  WEIGHTCAST_HOST_DEVICE explicit RunAccess(const TiledRun& run)
      : head_(run.head), outer_(run.outer.data()) {}

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE const RunHead& head() const { return head_; }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Spot find(std::uint32_t element) const {
    return find(element, element * head_.stride);
  }

  /// `along` is the element times the stride, for a caller who has a cheaper way to get that.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Spot find(std::uint32_t element, std::int64_t along) const {
    const Carry& row_end = head_.row_end;
    std::uint32_t carries = row_end.extent.divide(row_end.start + element);
    Spot spot{.address = head_.tensor + (along + (carries * row_end.jump)),
              .left_in_row = ((carries + 1) * row_end.extent.value) - (row_end.start + element)};
    WEIGHTCAST_UNROLL_BY(1)
    for (unsigned dim = 0; dim < head_.outer_carries; ++dim) {
      carries = outer_[dim].extent.divide(outer_[dim].start + carries);
      spot.address += carries * outer_[dim].jump;
    }
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(spot.address));
#endif
    return spot;
  }

  /// Reads a word's elements one by one. The word has that many bytes, and is padded with zeros.
  template <typename Held, typename Packed>
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Word gather(std::uint32_t word, std::uint32_t bytes) const {
    const auto read = [](const std::byte* from) {
      return cast_bits<Packed, Held>(load<typename Held::Bits>(from));
    };
    const std::uint32_t first = word * kPerWord<Packed>;
    Spot spot = find(first);
    if (bytes == kWordBytes && spot.left_in_row >= kPerWord<Packed>) {
      Word packed{};
      WEIGHTCAST_UNROLL_BY(kPerWord<Packed>)
      for (std::uint32_t i = 0; i < kPerWord<Packed>; ++i, spot.address += head_.stride) {
        packed.set(i, read(spot.address));
      }
      return packed;
    }
    constexpr std::uint32_t kSize = sizeof(typename Packed::Bits);
    WordBits bits = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (std::uint32_t i = bytes / kSize; i-- > 0;) {
      bits = (bits << (8 * kSize)) | read(find(first + i).address);
    }
    return same_bits<Word>(bits);
  }

  /// Writes the elements in the first `bytes` of a word, one by one.
  template <typename Held, typename Packed>
  WEIGHTCAST_HOST_DEVICE void scatter(std::uint32_t word, std::uint32_t bytes,
                                      const Word& packed) const {
    using Bits = Packed::Bits;
    const std::uint32_t first = word * kPerWord<Packed>;
    Spot spot = find(first);
    if (bytes == kWordBytes && spot.left_in_row >= kPerWord<Packed>) {
      WEIGHTCAST_UNROLL_BY(kPerWord<Packed>)
      for (std::uint32_t i = 0; i < kPerWord<Packed>; ++i, spot.address += head_.stride) {
        store(spot.address, cast_bits<Held, Packed>(packed.get<Bits>(i)));
      }
      return;
    }
    auto bits = same_bits<WordBits>(packed);
    WEIGHTCAST_UNROLL_BY(1)
    for (std::uint32_t i = 0; i < bytes / sizeof(Bits); ++i, bits >>= 8 * sizeof(Bits)) {
      store(find(first + i).address, cast_bits<Held, Packed>(static_cast<Bits>(bits)));
    }
  }

 private:
  RunHead head_;
  const Carry* outer_;
};

/// These two move the first `bytes` of a word in a bucket, and touch none of the others.
WEIGHTCAST_HOST_DEVICE inline Word load_word(const std::byte* from, std::uint32_t bytes) {
  if (bytes == kWordBytes) {
    return load_aligned<Word>(from);
  }
  WordBits bits = 0;
  WEIGHTCAST_UNROLL_BY(1)
  for (std::uint32_t i = bytes; i-- > 0;) {
    bits = (bits << 8U) | load<std::uint8_t>(from + i);
  }
  return same_bits<Word>(bits);
}

WEIGHTCAST_HOST_DEVICE inline void store_word(std::byte* to, std::uint32_t bytes,
                                              const Word& word) {
  if (bytes == kWordBytes) {
    store_aligned(to, word);
    return;
  }
  auto bits = same_bits<WordBits>(word);
  WEIGHTCAST_UNROLL_BY(1)
  for (std::uint32_t i = 0; i < bytes; ++i, bits >>= 8U) {
    store(to + i, static_cast<std::uint8_t>(bits));
  }
}

}  // namespace weightcast::kernels
