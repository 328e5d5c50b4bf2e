// The copy kernels' table. The host cuts each run into tiles, one for each block of threads, and
// works out whatever is the same for all of its words.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "base/tensor.hpp"
#include "kernels/flaws.hpp"
#include "kernels/words.hpp"

namespace weightcast::kernels {

inline constexpr std::uint32_t kWordBytes = sizeof(Word);
inline constexpr std::uint32_t kWordsPerThread = 8;
inline constexpr std::uint32_t kWordsPerTile = kWordsPerThread * kThreadsPerBlock;

/// The tile of a transposed matrix is a rectangle. Two threads share each of its rows, so that a
/// warp uses whole sectors of 32 bytes in the bucket, and 16 adjacent elements in the tensor.
inline constexpr std::uint32_t kThreadsPerTileRow = 2;
inline constexpr std::uint32_t kTileWidth = kThreadsPerTileRow * kWordsPerThread;
inline constexpr std::uint32_t kTileHeight = kThreadsPerBlock / kThreadsPerTileRow;

/// A longer run takes several rows of the table, so that a thread can count in 32 bits.
inline constexpr std::int64_t kMaxRunBytes = std::int64_t{1} << 30U;

/// How the index in one dimension of a box carries into the next.
struct Carry {
  std::int64_t jump;    ///< the bytes that each carry adds to the address
  std::uint32_t start;  ///< the index of the run's first element
  Divisor extent;
};

/// The part of a table's row that each thread keeps in registers.
struct RunHead {
  std::byte* tensor;    ///< the run's first element
  std::int64_t stride;  ///< in bytes, within a row of the box
  std::int64_t offset;  ///< in the bucket
  std::uint64_t start;  ///< in the packed box, in bytes
  Carry row_end;
  LaneFilter filter;
  std::uint32_t bytes;
  std::uint32_t pitch;  ///< the words in a row of a transposed matrix, or else 0
  std::uint8_t outer_carries;
  std::uint8_t per_word;  ///< elements
  DType held;
  DType packed;
  DType kept;
  /// Whether the elements of each whole word are adjacent and aligned in the tensor.
  std::uint8_t is_vectorised;
  std::array<std::byte, 2> unused;
};

/// The words of a run that one thread takes: `next`, and then every `step`th one below `end`.
struct WordRange {
  std::uint32_t next;
  std::uint32_t step;
  std::uint32_t end;
};

/// One row of the table.
struct TiledRun {
  RunHead head;
  std::array<Carry, kMaxDims - 2> outer;
  std::uint64_t length_term;
  std::uint32_t copy;  ///< the index of its sum and its flaws
  std::uint32_t first_block;
  Divisor tiles_across;  ///< of a transposed matrix
  std::uint32_t words;

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE WordRange words_of(unsigned block, unsigned thread) const {
    const std::uint32_t tile = block - first_block;
    if (head.pitch == 0) {
      const std::uint32_t first = tile * kWordsPerTile;
      return {first + thread, kThreadsPerBlock, std::min(first + kWordsPerTile, words)};
    }
    const std::uint32_t band = tiles_across.divide(tile);
    const std::uint32_t left = (tile - (band * tiles_across.value)) * kTileWidth;
    const std::uint32_t row = ((band * kTileHeight) + (thread / kThreadsPerTileRow)) * head.pitch;
    return {row + left + (thread % kThreadsPerTileRow), kThreadsPerTileRow,
            std::min(row + std::min(left + kTileWidth, head.pitch), words)};
  }
};

static_assert(std::has_unique_object_representations_v<TiledRun>, "tables are compared as bytes");

/// A table as a kernel sees it.
struct Tiles {
  const TiledRun* runs;
  std::uint32_t size;  ///< at least 1
  std::uint32_t blocks;

  /// Each run has a block or more, so a table of tiny runs needs no search.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE const TiledRun& run_of(unsigned block) const {
    std::uint32_t low = block - std::min(block, blocks - size);
    for (std::uint32_t high = std::min(block + 1, size); high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      if (runs[middle].first_block <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return runs[low];
  }
};

/// A table as the host makes it.
class TileTable {
 public:
  /// Only tests pass `max_bytes`, which is a multiple of a word.
  explicit TileTable(std::span<const Copy> copies, std::int64_t max_bytes = kMaxRunBytes) {
    runs_.reserve(copies.size());
    for (std::uint32_t index = 0; index < copies.size(); ++index) {
      const std::int64_t end = copies[index].first + copies[index].count;
      for (Copy part = copies[index]; part.first < end; part.first += part.count) {
        part.count = std::min(end - part.first, max_bytes / part.packed_size);
        add(part, index);
        part.offset += max_bytes;
      }
    }
  }

  [[nodiscard]] std::span<const std::byte> bytes() const { return std::as_bytes(std::span(runs_)); }

  /// `replica` is where the kernel finds `bytes()`.
  [[nodiscard]] Tiles at(const std::byte* replica) const {
    return {reinterpret_cast<const TiledRun*>(replica), static_cast<std::uint32_t>(runs_.size()),
            blocks_};
  }

 private:
  static std::uint32_t parts_of(std::uint32_t whole, std::uint32_t part) {
    return (whole + part - 1) / part;
  }

  /// No run is long enough to carry twice out of a dimension of more than 2^30 elements. So such a
  /// dimension counts as one of 2^30 that carries at the same element.
  static Carry carry_of(const Copy& copy, std::size_t dim, std::int64_t index) {
    const std::int64_t extent = std::min(copy.extent[dim], kMaxRunBytes);
    const std::int64_t left = std::min(copy.extent[dim] - index, extent);
    return {.jump = copy.stride[dim + 1] - (copy.extent[dim] * copy.stride[dim]),
            .start = static_cast<std::uint32_t>(extent - left),
            .extent = Divisor::of(static_cast<std::uint32_t>(extent))};
  }

  static bool can_vectorise(const Copy& copy, const RunHead& head) {
    const std::int64_t size = size_of(copy.held);
    const std::int64_t alignment = std::min(head.per_word * size, kRunAlignment);
    const auto is_aligned = [&](std::int64_t bytes) { return bytes % alignment == 0; };
    return copy.stride[0] == size && copy.first % head.per_word == 0 &&
           (copy.dims == 1 || copy.extent[0] % head.per_word == 0) &&
           is_aligned(std::bit_cast<std::int64_t>(head.tensor)) &&
           std::all_of(copy.stride.begin() + 1, copy.stride.begin() + copy.dims, is_aligned);
  }

  /// With few rows, most threads of a rectangle would have none.
  static std::uint32_t pitch_of(const Copy& copy) {
    const std::int64_t row_bytes = copy.extent[0] * copy.packed_size;
    const bool has_rectangles = is_transposed(copy) && row_bytes % kWordBytes == 0 &&
                                copy.count / copy.extent[0] >= kTileHeight / 8;
    return has_rectangles ? static_cast<std::uint32_t>(row_bytes / kWordBytes) : 0;
  }

  void add(const Copy& copy, std::uint32_t index) {
    TiledRun& run = runs_.emplace_back();
    RunHead& head = run.head;
    head = {.tensor = copy.origin + locate(copy, copy.first).bytes,
            .stride = copy.stride[0],
            .offset = copy.offset,
            .start = static_cast<std::uint64_t>(start_in_box(copy)),
            .row_end = {.jump = 0, .start = 0, .extent = Divisor::of(kMaxRunBytes)},
            .filter = filter_of(copy),
            .bytes = static_cast<std::uint32_t>(copy.count * copy.packed_size),
            .pitch = pitch_of(copy),
            .outer_carries = static_cast<std::uint8_t>(std::max(copy.dims - 2, 0)),
            .per_word = static_cast<std::uint8_t>(kWordBytes / copy.packed_size),
            .held = copy.held,
            .packed = copy.packed,
            .kept = copy.kept,
            .is_vectorised = 0,
            .unused = {}};
    head.is_vectorised = head.pitch == 0 && can_vectorise(copy, head) ? 1 : 0;
    std::int64_t element = copy.first;
    for (std::size_t dim = 0; dim + 1 < copy.dims; element /= copy.extent[dim++]) {
      (dim == 0 ? head.row_end : run.outer[dim - 1]) =
          carry_of(copy, dim, element % copy.extent[dim]);
    }

    run.length_term = length_term(copy);
    run.copy = index;
    run.first_block = blocks_;
    run.words = parts_of(head.bytes, kWordBytes);
    if (head.pitch == 0) {
      blocks_ += parts_of(run.words, kWordsPerTile);
    } else {
      run.tiles_across = Divisor::of(parts_of(head.pitch, kTileWidth));
      blocks_ += run.tiles_across.value * parts_of(run.words, kTileHeight * head.pitch);
    }
  }

  std::vector<TiledRun> runs_;
  std::uint32_t blocks_ = 0;
};

}  // namespace weightcast::kernels
