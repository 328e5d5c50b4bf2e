// The kernels that pack, unpack and scan runs. Each takes the digest of the packed words while they
// are in its registers, so memory is read once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "kernels/run_access.hpp"

namespace weightcast::kernels {

/// A scan reads tensors as packing does, and looks for flaws instead of writing a bucket.
enum class Pass : std::uint8_t { pack, unpack, scan };

/// The lane keys of a page. A block computes them once, in shared memory.
using PageOfKeys = std::array<Word, kLanesPerPage * kLaneBytes / kWordBytes>;

/// One thread's part of a tile.
template <Pass Kind>
class TileWorker {
 public:
  WEIGHTCAST_HOST_DEVICE TileWorker(const TiledRun& run, std::byte* bucket, const PageOfKeys& keys)
      : row_(run),
        run_(run),
        bucket_(Kind == Pass::scan ? nullptr : bucket + run.head.offset),
        keys_(keys) {}

  /// Returns the digest term of those words.
  WEIGHTCAST_HOST_DEVICE std::uint64_t move(WordRange words) {
    const RunHead& head = run_.head();
    if (head.is_vectorised != 0) {
      if (head.held == head.packed) {
        move_vectors<Verbatim<Lane>, Verbatim<Lane>>(words);
      } else {
        with_cast(head, [&](auto held, auto packed) {
          move_vectors<decltype(held), decltype(packed)>(words);
        });
      }
      if (words.next >= words.end) {
        return digest_;
      }
      run_ = RunAccess(row_);  // Reading the row again leaves more registers for the batches.
    }
    WEIGHTCAST_UNROLL_BY(1)
    for (; words.next < words.end; words.next += words.step) {
      move_elements_of(words.next);
    }
    return digest_;
  }

  /// The flaws of the words that a scan has moved.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Flaws flaws(WordRange words) const {
    const RunHead& head = run_.head();
    Flaws found = 0;
    if (head.filter.suspects(marks_)) {
      WEIGHTCAST_UNROLL_BY(1)
      for (; words.next < words.end; words.next += words.step) {
        const std::uint32_t count = bytes_of(words.next) * head.per_word / kWordBytes;
        WEIGHTCAST_UNROLL_BY(1)
        for (std::uint32_t i = 0; i < count; ++i) {
          found |= flaws_of_element(head, run_.find((words.next * head.per_word) + i).address);
        }
      }
    }
    return found;
  }

 private:
  /// Moves words in batches, whose loads are all in flight before the first store. It leaves those
  /// at the end of the run that do not fill a batch.
  template <typename Held, typename Packed>
  WEIGHTCAST_HOST_DEVICE void move_vectors(WordRange& words) {
    using HeldWord = WordIn<Held, Packed>;
    using Loaded = std::conditional_t<Kind == Pass::unpack, Word, HeldWord>;
    constexpr std::uint32_t kBatch = std::is_same_v<Held, Packed> ? 4 : 2;  // casts need registers
    const std::uint32_t end = std::min(words.end, run_.head().bytes / kWordBytes);
    const auto word_at = [&](std::uint32_t i) { return words.next + (i * kThreadsPerBlock); };
    const auto in_tensor = [&](std::uint32_t i) {
      return run_.find(word_at(i) * run_.head().per_word, word_at(i) * sizeof(HeldWord)).address;
    };

    WEIGHTCAST_UNROLL_BY(1)
    for (; word_at(kBatch - 1) < end; words.next = word_at(kBatch)) {
      // Finding a word may wait for the table, so no load comes in between.
      std::array<const std::byte*, kBatch> sources;
      WEIGHTCAST_UNROLL_BY(kBatch)
      for (std::uint32_t i = 0; i < kBatch; ++i) {
        sources[i] = Kind == Pass::unpack ? in_bucket(word_at(i)) : in_tensor(i);
      }
      std::array<Loaded, kBatch> loaded;
      WEIGHTCAST_UNROLL_BY(kBatch)
      for (std::uint32_t i = 0; i < kBatch; ++i) {
        loaded[i] = load_aligned<Loaded>(sources[i]);
      }
      WEIGHTCAST_UNROLL_BY(kBatch)
      for (std::uint32_t i = 0; i < kBatch; ++i) {
        if constexpr (Kind == Pass::unpack) {
          store_aligned(in_tensor(i), cast_word<Held, Packed, Packed>(loaded[i]));
          count_aligned(word_at(i), loaded[i]);
        } else {
          const Word packed = cast_word<Packed, Held, Packed>(loaded[i]);
          if constexpr (Kind == Pass::pack) {
            store_aligned(in_bucket(word_at(i)), packed);
          }
          count_aligned(word_at(i), packed);
        }
      }
    }
  }

  WEIGHTCAST_HOST_DEVICE void move_elements_of(std::uint32_t word) {
    const std::uint32_t bytes = bytes_of(word);
    Word packed{};
    if constexpr (Kind == Pass::unpack) {
      packed = load_word(in_bucket(word), bytes);
    }
    with_formats(run_.head(), [&]<typename Held, typename Packed>(Held, Packed) {
      if constexpr (Kind == Pass::unpack) {
        run_.template scatter<Held, Packed>(word, bytes, packed);
      } else {
        packed = run_.template gather<Held, Packed>(word, bytes);
      }
    });
    if constexpr (Kind == Pass::pack) {
      store_word(in_bucket(word), bytes, packed);
    }
    if (run_.head().start % kWordBytes == 0) {
      count_aligned(word, packed);
    } else {
      digest_ += weigh(packed.lanes, start_of(word));
      mark(packed);
    }
  }

  /// Like `weigh`, for a word that is aligned in its box, and so lies within one page.
  WEIGHTCAST_HOST_DEVICE void count_aligned(std::uint32_t word, const Word& packed) {
    const std::uint64_t start = start_of(word);
    const Word keys = keys_[start / kWordBytes % keys_.size()];
    std::uint64_t in_page = 0;
    for (std::size_t i = 0; i < keys.lanes.size(); ++i) {
      in_page += std::uint64_t{packed.lanes[i]} * keys.lanes[i];
    }
    digest_ += in_page * page_key(start / kLaneBytes);
    mark(packed);
  }

  WEIGHTCAST_HOST_DEVICE void mark(const Word& packed) {
    if constexpr (Kind == Pass::scan) {
      for (const Lane lane : packed.lanes) {
        marks_ |= run_.head().filter.mark(lane);
      }
    }
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint32_t bytes_of(std::uint32_t word) const {
    return std::min(run_.head().bytes - (word * kWordBytes), std::uint32_t{kWordBytes});
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint64_t start_of(std::uint32_t word) const {
    return run_.head().start + (std::uint64_t{word} * kWordBytes);
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::byte* in_bucket(std::uint32_t word) const {
    return bucket_ + (std::size_t{word} * kWordBytes);
  }

  const TiledRun& row_;
  RunAccess run_;
  std::byte* bucket_;  ///< at the run's first word
  const PageOfKeys& keys_;
  std::uint64_t digest_ = 0;
  Lane marks_ = 0;
};

template <Pass Kind>
struct CopyKernel {
  static constexpr unsigned kResidentBlocks = 4;

  Tiles tiles;
  std::byte* bucket = nullptr;    ///< aligned to a word. A scan has none.
  std::uint64_t* sums = nullptr;  ///< if not null, the kernel adds each copy's digest to its own
  Flaws* flaws = nullptr;         ///< likewise, for the copies that a scan has `is_scanned`

  [[nodiscard]] unsigned blocks() const { return tiles.blocks; }

  WEIGHTCAST_HOST_DEVICE void run(Block block) const {
    static_assert(kThreadsPerBlock == kLanesPerPage);
    WEIGHTCAST_SHARED PageOfKeys keys;
    Block::exchange([&](unsigned thread) {
      constexpr unsigned kLanes = kWordBytes / kLaneBytes;
      keys[thread / kLanes].lanes[thread % kLanes] = lane_key(thread);
    });

    const TiledRun& run = tiles.run_of(block.index());
    PerThread<std::uint64_t> terms;
    Block::each_thread([&](unsigned thread) {
      const WordRange words = run.words_of(block.index(), thread);
      TileWorker<Kind> worker(run, bucket, keys);
      terms[thread] = worker.move(words) + (words.next == 0 ? run.length_term : 0);
      if constexpr (Kind == Pass::scan) {
        if (const Flaws found = worker.flaws(words); found != 0) {
          note_flaws(flaws[run.copy], found);
        }
      }
    });
    if (sums != nullptr) {
      add_to(sums + run.copy, terms);
    }
  }
};

using PackKernel = CopyKernel<Pass::pack>;
using UnpackKernel = CopyKernel<Pass::unpack>;
using ScanKernel = CopyKernel<Pass::scan>;
using CopyKernels = std::tuple<PackKernel, UnpackKernel, ScanKernel>;

}  // namespace weightcast::kernels
