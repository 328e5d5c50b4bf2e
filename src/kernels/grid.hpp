// What each GPU thread does. It is plain C++, so that tests can run a whole grid on the host.
//
// Work is divided by the bucket's bytes, not by copies: a thread takes 16 aligned bytes at a time
// and looks up whose they are. One large run and thousands of tiny ones load the GPU alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/move.hpp"

namespace weightcast::kernels {

inline constexpr unsigned kThreadsPerBlock = 256;
inline constexpr std::int64_t kBytesPerSweep = kThreadsPerBlock * kAlignment;
inline constexpr std::int64_t kBytesPerBlock = 4 * kBytesPerSweep;

/// The kernel's one argument.
struct Launch {
  Direction direction;
  const Copy* copies;  ///< in bucket order
  std::int64_t size;   ///< of the table: at least 1
  std::byte* bucket;   ///< aligned to `kAlignment`
  std::int64_t begin;  ///< the bytes of the bucket that the copies span
  std::int64_t end;

  /// `on_gpu` is the GPU's replica of `table`.
  static Launch over(Direction direction, std::span<const Copy> table, const Copy* on_gpu,
                     std::byte* bucket) {
    return {direction,           on_gpu, std::ssize(table), bucket, table.front().offset,
            end_of(table.back())};
  }

  [[nodiscard]] unsigned blocks() const {
    return static_cast<unsigned>((end - begin + kBytesPerBlock - 1) / kBytesPerBlock);
  }
};

/// One access of that many bytes.
template <std::size_t Bytes>
struct alignas(Bytes) [[gnu::may_alias]] Word {
  std::array<std::byte, Bytes> bytes;
};

/// Copies with the widest accesses that both addresses and the length allow.
struct Words {
  template <std::size_t Bytes = kAlignment>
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
      *reinterpret_cast<Word<Bytes>*>(to + at) = *reinterpret_cast<const Word<Bytes>*>(from + at);
    }
  }
};

/// The last copy that starts at or before `position`, given that the one at `low` does.
WEIGHTCAST_HOST_DEVICE inline std::int64_t find_copy(const Launch& launch, std::int64_t low,
                                                     std::int64_t position) {
  for (std::int64_t high = launch.size; high - low > 1;) {
    const std::int64_t middle = low + ((high - low) / 2);
    if (launch.copies[middle].offset <= position) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

/// Moves the 16 bytes at `position` in the bucket, or as many as the copy has left.
WEIGHTCAST_HOST_DEVICE inline void move_word(const Launch& launch, const Copy& copy,
                                             std::int64_t position) {
  const bool packing = launch.direction == Direction::pack;
  const std::int64_t bytes = least(kAlignment, end_of(copy) - position);
  const std::int64_t begin = (position - copy.offset) / copy.packed_size;
  const std::int64_t count = bytes / copy.packed_size;
  std::byte* const packed = launch.bucket + position;

  if (copy.held == copy.packed && copy.stride[0] == copy.packed_size) {
    const Place place = locate(copy, copy.first + begin);
    if (place.column + count <= copy.extent[0]) {
      std::byte* const held = copy.origin + place.bytes;
      Words::copy(packing ? packed : held, packing ? held : packed, bytes);
      return;
    }
  }

  // Elements that move singly are gathered first: the bucket may be at the far end of PCIe.
  Word<kAlignment> gathered{};
  if (!packing) {
    Words::copy(gathered.bytes.data(), packed, bytes);
  }
  move_elements<Words>(launch.direction, copy, begin, begin + count, gathered.bytes.data());
  if (packing) {
    Words::copy(packed, gathered.bytes.data(), bytes);
  }
}

/// In each sweep, neighbouring threads take neighbouring words, so that their accesses coalesce.
WEIGHTCAST_HOST_DEVICE inline void run_thread(const Launch& launch, unsigned block,
                                              unsigned thread) {
  const std::int64_t begin = launch.begin + (block * kBytesPerBlock);
  const std::int64_t end = least(begin + kBytesPerBlock, launch.end);
  std::int64_t index = 0;
  for (std::int64_t position = begin + (thread * kAlignment); position < end;
       position += kBytesPerSweep) {
    if (position >= end_of(launch.copies[index])) {
      index = find_copy(launch, index, position);
    }
    if (position < end_of(launch.copies[index])) {
      move_word(launch, launch.copies[index], position);
    }
  }
}

}  // namespace weightcast::kernels
