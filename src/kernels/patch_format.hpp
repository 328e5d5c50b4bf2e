// The format of a patch, written once for the host and the GPU.
//
// Each run of a bucket is cut into tiles. A patch has the 16-bit length of each tile's code, and
// then the codes. It is empty if nothing has changed, and so is the code of a tile.
//
// A code lists the tile's changes. Each is a Rice code of the gap since the one before, and a step.
// A step is the signed difference of the two values' bits, and its width is how many bits that
// takes. The code has the width and that many low bits of the new value. The receiver moves to the
// nearest value that ends in those bits. That costs one bit more than the step itself would, and
// makes a patch idempotent: memory that two parameters share is patched twice, in any order.
//
//     header | unary parts, forwards -->   <-- binary parts, backwards
//
// A change's unary part is the gap's quotient and the width's excess over the tile's least, each as
// that many zeros and a one. Its binary part is the gap's remainder and the value's low bits. With
// the parts apart, a GPU's thread finds any change by counting ones.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/move.hpp"

namespace weightcast::kernels {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::uint32_t kPatchTileBytes = 32U << 10U;
/// A code takes less than twice its tile's bytes, or a few more for a very short tile.
using CodeLength = std::uint16_t;

/// Bits are numbered from the lowest of the first word.
using PatchWord = std::uint64_t;
inline constexpr std::uint32_t kPatchWordBits = 64;

/// The words to allocate for that many bytes. Any access also touches the next word.
WEIGHTCAST_HOST_DEVICE constexpr std::size_t patch_words(std::size_t bytes) {
  return (bytes / sizeof(PatchWord)) + 2;
}

WEIGHTCAST_HOST_DEVICE inline std::uint32_t highest_one(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(bits);
#else
  return 31 ^ __builtin_clz(bits);
#endif
}

WEIGHTCAST_HOST_DEVICE inline std::uint32_t lowest_one(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(bits) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

WEIGHTCAST_HOST_DEVICE inline PatchWord low_bits(PatchWord word, std::uint32_t count) {
  return word & ((PatchWord{1} << count) - 1);
}

/// The 64 bits from bit `at` on.
WEIGHTCAST_HOST_DEVICE inline PatchWord bits_at(const PatchWord* words, std::uint32_t at) {
  const PatchWord* word = words + (at / kPatchWordBits);
  const std::uint32_t shift = at % kPatchWordBits;
  return (word[0] >> shift) | ((word[1] << 1U) << (kPatchWordBits - 1 - shift));
}

/// Sets bits from `at` on, in words that a block's other threads may be writing too.
WEIGHTCAST_HOST_DEVICE inline void set_bits(PatchWord* words, std::uint32_t at, PatchWord bits) {
  PatchWord* word = words + (at / kPatchWordBits);
  const std::uint32_t shift = at % kPatchWordBits;
  const PatchWord rest = (bits >> 1U) >> (kPatchWordBits - 1 - shift);
#ifdef __CUDA_ARCH__
  atomicOr(reinterpret_cast<unsigned long long*>(word), bits << shift);
  if (rest != 0) {
    atomicOr(reinterpret_cast<unsigned long long*>(word + 1), rest);
  }
#else
  word[0] |= bits << shift;
  word[1] |= rest;
#endif
}

/// A part of a run. Its values are the run's elements, or the halves of 8-byte ones.
struct PatchTile {
  std::uint32_t start;  ///< in bytes, from the start of the run
  std::uint32_t bytes;
  std::uint32_t shift;  ///< the logarithm of a value's bytes

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint32_t values() const { return bytes >> shift; }
};

WEIGHTCAST_HOST_DEVICE inline std::uint32_t count_tiles(const Copy& run) {
  return static_cast<std::uint32_t>(((run.count * run.packed_size) + kPatchTileBytes - 1) /
                                    kPatchTileBytes);
}

WEIGHTCAST_HOST_DEVICE inline PatchTile tile_of(const Copy& run, std::uint32_t index) {
  const std::uint32_t start = index * kPatchTileBytes;
  const std::int64_t bytes = least(kPatchTileBytes, (run.count * run.packed_size) - start);
  return {start, static_cast<std::uint32_t>(bytes), run.packed_size < 4 ? run.packed_size / 2U : 2};
}

/// Where the tensor holds the byte that is packed `at` bytes into the run.
WEIGHTCAST_HOST_DEVICE inline std::byte* address_in(const Copy& run, std::uint32_t at) {
  const std::uint32_t element = at >> highest_one(run.packed_size);
  return run.origin + locate(run, run.first + element).bytes + (at & (run.packed_size - 1U));
}

/// Calls `visit` with a zero of the unsigned type that has a tile's values.
template <typename Visitor>
WEIGHTCAST_HOST_DEVICE auto with_value_type(const PatchTile& tile, Visitor visit) {
  if (tile.shift == 0) {
    return visit(std::uint8_t{});
  }
  return tile.shift == 1 ? visit(std::uint16_t{}) : visit(std::uint32_t{});
}

/// The number in the low `width` bits, in two's complement.
WEIGHTCAST_HOST_DEVICE inline std::int32_t signed_in(std::uint32_t bits, std::uint32_t width) {
  return static_cast<std::int32_t>(bits << (32 - width)) >> (32 - width);
}

struct Change {
  std::uint32_t gap;  ///< the values that are skipped before it
  std::uint32_t width;
  std::uint32_t value;  ///< only its low `width` bits count

  template <typename Value>
  WEIGHTCAST_HOST_DEVICE static Change between(std::uint32_t gap, Value old, Value next) {
    constexpr std::uint32_t kBits = 8 * sizeof(Value);
    const std::int32_t step = signed_in(std::uint32_t{next} - old, kBits);
    const std::uint32_t size = step < 0 ? 0U - static_cast<std::uint32_t>(step) : step;
    return {gap, static_cast<std::uint32_t>(least(highest_one(size | 1U) + 2, kBits)), next};
  }

  template <typename Value>
  WEIGHTCAST_HOST_DEVICE void apply_to(std::byte* address) const {
    const auto old = static_cast<std::uint32_t>(load<Value>(address));
    store(address, static_cast<Value>(old + signed_in(value - old, width)));
  }
};

/// A place among a code's unary parts and one among its binary parts, or the bits that each takes.
struct CodeBits {
  std::uint32_t unary = 0;
  std::uint32_t binary = 0;
};

/// How one tile's changes are coded. Its header has their number and the least width.
struct TileCode {
  static constexpr std::uint32_t kCountBits = 15;
  static constexpr std::uint32_t kHeaderBits = kCountBits + 5;
  static_assert(kPatchTileBytes <= 1U << kCountBits);

  std::uint32_t changes = 0;
  std::uint32_t least_width = 0;
  std::uint32_t remainder_bits = 0;

  WEIGHTCAST_HOST_DEVICE static TileCode of(const PatchTile& tile, std::uint32_t changes,
                                            std::uint32_t least_width) {
    const std::uint32_t spacing = tile.values() / changes;
    return {changes, least_width, spacing > 1 ? highest_one(spacing - 1) : 0};
  }

  /// The code for changes whose widths add up to `widths`.
  WEIGHTCAST_HOST_DEVICE static TileCode choose(const PatchTile& tile, std::uint32_t changes,
                                                std::uint32_t widths) {
    return of(tile, changes, widths / changes);
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE CodeBits bits_of(const Change& change) const {
    const std::uint32_t excess = excess_of(change);
    return {(change.gap >> remainder_bits) + excess + 2, remainder_bits + least_width + excess};
  }

  /// The bytes of a code whose changes take these bits in all.
  WEIGHTCAST_HOST_DEVICE static std::uint32_t length_of(CodeBits total) {
    return (kHeaderBits + total.unary + total.binary + 7) / 8;
  }

  // These two write to words that started as zeros.
  WEIGHTCAST_HOST_DEVICE void write_header(PatchWord* words) const {
    set_bits(words, 0, (changes - 1) | ((least_width - 1) << kCountBits));
  }

  WEIGHTCAST_HOST_DEVICE void write(const Change& change, PatchWord* words, CodeBits& at) const {
    const CodeBits bits = bits_of(change);
    const std::uint32_t excess = excess_of(change);
    set_bits(words, at.unary + (change.gap >> remainder_bits), 1 | (PatchWord{2} << excess));
    at = {at.unary + bits.unary, at.binary - bits.binary};
    const PatchWord binary =
        low_bits(change.gap, remainder_bits) | (PatchWord{change.value} << remainder_bits);
    set_bits(words, at.binary, low_bits(binary, bits.binary));
  }

  /// Returns false if the code is damaged. It reads no word after the one that follows `at.binary`.
  WEIGHTCAST_HOST_DEVICE bool read(const PatchWord* words, CodeBits& at, Change& change) const {
    const std::uint32_t start = at.unary;
    PatchWord unary = 0;
    for (;; at.unary += 32) {
      if (at.unary >= at.binary) {
        return false;
      }
      unary = bits_at(words, at.unary);
      if (static_cast<std::uint32_t>(unary) != 0) {
        break;
      }
    }
    const std::uint32_t zeros = lowest_one(unary);
    const std::uint32_t quotient = at.unary + zeros - start;
    const std::uint32_t excess =
        lowest_one((unary >> zeros >> 1U) | (PatchWord{1} << (32 - least_width)));
    const std::uint32_t bits = remainder_bits + least_width + excess;
    at.unary += zeros + excess + 2;
    if (at.unary + bits > at.binary) {
      return false;
    }
    at.binary -= bits;
    const PatchWord binary = bits_at(words, at.binary);
    const auto remainder = static_cast<std::uint32_t>(low_bits(binary, remainder_bits));
    change = {(quotient << remainder_bits) | remainder, least_width + excess,
              static_cast<std::uint32_t>(binary >> remainder_bits)};
    return true;
  }

 private:
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint32_t excess_of(const Change& change) const {
    return (change.width > least_width ? change.width : least_width) - least_width;
  }
};

/// A tile's code, as it lies in a patch.
struct CodedTile {
  TileCode code;
  const PatchWord* words = nullptr;
  CodeBits first;  ///< where its first change is
};

/// A patch that has arrived, and so may hold anything.
struct Patch {
  const PatchWord* words;  ///< `patch_words(bytes)` of them
  std::uint32_t bytes;
  std::uint32_t tiles;  ///< in its bucket

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint32_t length_of(std::uint32_t tile) const {
    const std::size_t at = tile * sizeof(CodeLength);
    return at + sizeof(CodeLength) <= bytes
               ? load<CodeLength>(reinterpret_cast<const std::byte*>(words) + at)
               : 0;
  }

  /// `before` is the sum of the earlier tiles' lengths. A code that is cut short has no changes.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE CodedTile open(const PatchTile& tile, std::uint32_t length,
                                                      std::uint64_t before) const {
    const std::uint64_t start = (tiles * sizeof(CodeLength)) + before;
    if (8 * length <= TileCode::kHeaderBits || start + length > bytes) {
      return {};
    }
    const PatchWord* own = words + (start / sizeof(PatchWord));
    const auto at = static_cast<std::uint32_t>(8 * (start % sizeof(PatchWord)));
    const auto header =
        static_cast<std::uint32_t>(low_bits(bits_at(own, at), TileCode::kHeaderBits));
    const auto changes = static_cast<std::uint32_t>(low_bits(header, TileCode::kCountBits)) + 1;
    return {TileCode::of(tile, changes, (header >> TileCode::kCountBits) + 1),
            own,
            {at + TileCode::kHeaderBits, at + (8 * length)}};
  }
};

/// A run of a bucket, with its tiles' place among the bucket's.
struct PatchRun {
  Copy copy;
  std::uint64_t first_tile;
};

}  // namespace weightcast::kernels
