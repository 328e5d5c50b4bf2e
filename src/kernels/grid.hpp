// What each GPU thread does. It is plain C++, so that tests can run a whole grid on the host.
//
// Work is divided by the bucket's bytes, not by copies: a thread takes 16 aligned bytes at a time
// and looks up whose they are. One large run and thousands of tiny ones load the GPU alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/limits.hpp"
#include "kernels/block.hpp"
#include "kernels/move.hpp"

namespace weightcast::kernels {

inline constexpr std::int64_t kBytesPerSweep = kThreadsPerBlock * kRunAlignment;

/// A copy table as a kernel sees it. Each block of threads makes `Sweeps` sweeps.
template <std::int64_t Sweeps>
struct Grid {
  static constexpr std::int64_t kBytesPerBlock = Sweeps * kBytesPerSweep;

  /// In bucket order. A run that unpacks to several places has one copy for each, side by side.
  const Copy* copies;
  std::int64_t size;   ///< of the table: at least 1
  std::int64_t begin;  ///< the bytes of the bucket that the copies span
  std::int64_t end;

  /// `on_gpu` is the GPU's replica of `table`.
  static Grid over(std::span<const Copy> table, const Copy* on_gpu) {
    return {on_gpu, std::ssize(table), table.front().offset, end_of(table.back())};
  }

  [[nodiscard]] unsigned blocks() const {
    return static_cast<unsigned>((end - begin + kBytesPerBlock - 1) / kBytesPerBlock);
  }

  /// Calls `visit(index, position)` for each of a thread's words, with the index of each copy that
  /// has it. In each sweep, adjacent threads take adjacent words, so that their accesses coalesce.
  template <typename Visitor>
  WEIGHTCAST_HOST_DEVICE void for_each_word(unsigned block, unsigned thread, Visitor visit) const {
    const std::int64_t start = begin + (block * kBytesPerBlock);
    const std::int64_t stop = least(start + kBytesPerBlock, end);
    std::int64_t index = find_copy(0, start);
    for (std::int64_t position = start + (thread * kRunAlignment); position < stop;
         position += kBytesPerSweep) {
      if (position >= end_of(copies[index])) {
        index = find_copy(index, position);
      }
      for (std::int64_t same_run = index; same_run >= 0 && position < end_of(copies[same_run]);
           --same_run) {
        visit(same_run, position);
      }
    }
  }

  /// The last copy that starts at or before `position`, given that the one at `low` does.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::int64_t find_copy(std::int64_t low,
                                                              std::int64_t position) const {
    for (std::int64_t high = size; high - low > 1;) {
      const std::int64_t middle = low + ((high - low) / 2);
      if (copies[middle].offset <= position) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

/// One access of that many bytes.
template <std::size_t Bytes>
struct alignas(Bytes) [[gnu::may_alias]] Access {
  std::array<std::byte, Bytes> bytes;
};

/// Copies with the widest accesses that both addresses and the length allow.
struct Words {
  template <std::size_t Bytes = kRunAlignment>
  WEIGHTCAST_HOST_DEVICE static void copy(std::byte* to, const std::byte* from,
                                          std::int64_t bytes) {
    if constexpr (Bytes > 1) {
      const auto addresses =
          reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from);
      if ((addresses | static_cast<std::uintptr_t>(bytes)) % Bytes != 0) {
        copy<Bytes / 2>(to, from, bytes);
        return;
      }
    }
    for (std::int64_t at = 0; at < bytes; at += Bytes) {
      *reinterpret_cast<Access<Bytes>*>(to + at) =
          *reinterpret_cast<const Access<Bytes>*>(from + at);
    }
  }
};

/// A copy's part of the 16 bytes at some position in the bucket.
struct Slice {
  std::int64_t begin;  ///< in elements, from the start of the run
  std::int64_t count;
  std::int64_t bytes;
  std::byte* dense;  ///< where the tensor holds them just as they are packed, or null
};

WEIGHTCAST_HOST_DEVICE inline Slice slice_at(const Copy& copy, std::int64_t position) {
  const std::int64_t bytes = least(kRunAlignment, end_of(copy) - position);
  Slice slice{.begin = (position - copy.offset) / copy.packed_size,
              .count = bytes / copy.packed_size,
              .bytes = bytes,
              .dense = nullptr};
  if (rows_are_packed(copy)) {
    const Place place = locate(copy, copy.first + slice.begin);
    if (place.column + slice.count <= copy.extent[0]) {
      slice.dense = copy.origin + place.bytes;
    }
  }
  return slice;
}

/// Moves a slice between its tensor and `packed`.
WEIGHTCAST_HOST_DEVICE inline void move_slice(Direction direction, const Copy& copy,
                                              const Slice& slice, std::byte* packed) {
  const bool packing = direction == Direction::pack;
  if (slice.dense != nullptr) {
    Words::copy(packing ? packed : slice.dense, packing ? slice.dense : packed, slice.bytes);
    return;
  }

  // Elements that move singly are gathered first: the bucket may be at the far end of PCIe.
  Access<kRunAlignment> gathered{};
  if (!packing) {
    Words::copy(gathered.bytes.data(), packed, slice.bytes);
  }
  move_elements<Words>(direction, copy, slice.begin, slice.begin + slice.count,
                       gathered.bytes.data());
  if (packing) {
    Words::copy(packed, gathered.bytes.data(), slice.bytes);
  }
}

/// The copy kernel's one argument.
struct CopyLaunch {
  Grid<4> grid;
  Direction direction;
  std::byte* bucket;  ///< aligned to `kRunAlignment`

  static CopyLaunch over(Direction direction, std::span<const Copy> table, const Copy* on_gpu,
                         std::byte* bucket) {
    return {decltype(grid)::over(table, on_gpu), direction, bucket};
  }

  [[nodiscard]] unsigned blocks() const { return grid.blocks(); }
  WEIGHTCAST_HOST_DEVICE void run(Block block) const;
};

WEIGHTCAST_HOST_DEVICE inline void run_thread(const CopyLaunch& launch, unsigned block,
                                              unsigned thread) {
  launch.grid.for_each_word(block, thread, [&](std::int64_t index, std::int64_t position) {
    const Copy& copy = launch.grid.copies[index];
    move_slice(launch.direction, copy, slice_at(copy, position), launch.bucket + position);
  });
}

WEIGHTCAST_HOST_DEVICE inline void CopyLaunch::run(Block block) const {
  Block::each_thread([&](unsigned thread) { run_thread(*this, block.index(), thread); });
}

}  // namespace weightcast::kernels
