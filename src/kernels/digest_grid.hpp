// What each GPU thread does for a digest. The runs are laid out as in a bucket that never exists,
// so the work is divided, and the words are read, just as they are for packing.
#pragma once

#include <cstdint>
#include <span>

#ifdef __CUDACC__
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#endif

#include "base/limits.hpp"
#include "kernels/digest_keys.hpp"
#include "kernels/flaws.hpp"
#include "kernels/grid.hpp"
#include "kernels/words.hpp"

namespace weightcast::kernels {

/// The digest kernel's one argument.
struct DigestLaunch {
  Grid<16> grid;        ///< more sweeps than a copy makes, for fewer atomic additions
  std::uint64_t* sums;  ///< the kernel adds each copy's digest to its own
  Flaws* flaws;         ///< likewise, for the copies that are scanned

  /// Gives `table` the offsets that the kernel needs, so it is uploaded to `on_gpu` afterwards.
  static DigestLaunch over(std::span<Copy> table, const Copy* on_gpu, std::uint64_t* sums,
                           Flaws* flaws = nullptr) {
    std::int64_t end = 0;
    for (Copy& copy : table) {
      copy.offset = (end + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
      end = end_of(copy);
    }
    return {decltype(grid)::over(table, on_gpu), sums, flaws};
  }

  [[nodiscard]] unsigned blocks() const { return grid.blocks(); }
  WEIGHTCAST_HOST_DEVICE void run(Block block) const;
};

/// On a GPU, the threads of a warp that have the same index share one atomic addition.
WEIGHTCAST_HOST_DEVICE inline void add_to(std::uint64_t* sums, std::int64_t index,
                                          std::uint64_t share) {
#ifdef __CUDA_ARCH__
  namespace cg = cooperative_groups;
  using Sum = unsigned long long;
  const auto peers = cg::labeled_partition(cg::coalesced_threads(), static_cast<int>(index));
  const Sum total = cg::reduce(peers, Sum{share}, cg::plus<Sum>());
  if (peers.thread_rank() == 0) {
    atomicAdd(reinterpret_cast<Sum*>(sums + index), total);
  }
#else
  sums[index] += share;
#endif
}

/// The packed bytes at `position`, padded with zeros where the copy ends.
WEIGHTCAST_HOST_DEVICE inline Access<kRunAlignment> read_word(const Copy& copy,
                                                              std::int64_t position) {
  const Slice slice = slice_at(copy, position);
  if (slice.dense != nullptr && slice.bytes == kRunAlignment &&
      reinterpret_cast<std::uintptr_t>(slice.dense) % kRunAlignment == 0) {
    return *reinterpret_cast<const Access<kRunAlignment>*>(
        slice.dense);  // Straight into registers.
  }
  Access<kRunAlignment> word{};
  move_slice(Direction::pack, copy, slice, word.bytes.data());
  return word;
}

WEIGHTCAST_HOST_DEVICE inline void run_thread(const DigestLaunch& launch, unsigned block,
                                              unsigned thread) {
  std::int64_t owner = 0;
  std::uint64_t share = 0;
  LaneFilter filter = filter_of(launch.grid.copies[owner]);
  const auto hand_in = [&] {
    if (share != 0) {
      add_to(launch.sums, owner, share);
    }
  };
  launch.grid.for_each_word(block, thread, [&](std::int64_t index, std::int64_t position) {
    if (index != owner) {
      hand_in();
      owner = index;
      share = 0;
      filter = filter_of(launch.grid.copies[owner]);
    }
    const Copy& copy = launch.grid.copies[index];
    using Lanes = std::array<Lane, kRunAlignment / kLaneBytes>;
    const std::int64_t in_run = position - copy.offset;
    const auto lanes = same_bits<Lanes>(read_word(copy, position));
    share += weigh(lanes, start_in_box(copy) + in_run);
    share += in_run == 0 ? length_term(copy) : 0;

    Lane marks = 0;
    for (const Lane lane : lanes) {
      marks |= filter.mark(lane);
    }
    if (filter.suspects(marks)) {
      const Slice slice = slice_at(copy, position);
      note_flaws(launch.flaws[index], classify(copy, slice.begin, slice.begin + slice.count));
    }
  });
  hand_in();
}

WEIGHTCAST_HOST_DEVICE inline void DigestLaunch::run(Block block) const {
  Block::each_thread([&](unsigned thread) { run_thread(*this, block.index(), thread); });
}

}  // namespace weightcast::kernels
