// The kernels that make and apply patches. A block takes one tile, and gives the host's very bytes.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/block.hpp"
#include "kernels/patch_format.hpp"
#include "kernels/words.hpp"

namespace weightcast::kernels {

/// Runs, as a kernel sees them.
struct TileGrid {
  struct Row {
    PatchRun run;
    std::uint64_t first_block;
  };

  const Row* rows;
  std::uint32_t size;  ///< at least 1
  std::uint32_t blocks;

  /// `upload` gives the GPU's replica of a span of rows.
  static TileGrid over(std::span<const PatchRun> runs, const auto& upload) {
    std::vector<Row> table(runs.size());
    std::uint32_t blocks = 0;
    for (std::size_t i = 0; i < runs.size(); ++i) {
      table[i] = {runs[i], blocks};
      blocks += count_tiles(runs[i].copy);
    }
    return {upload(std::span<const Row>(table)), static_cast<std::uint32_t>(runs.size()), blocks};
  }

  struct Work {
    const Copy& run;
    PatchTile tile;
    std::uint32_t number;  ///< of the tile in its bucket
  };

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Work work_of(Block block) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = size; high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      (rows[middle].first_block <= block.index() ? low : high) = middle;
    }
    const PatchRun& run = rows[low].run;
    const auto index = static_cast<std::uint32_t>(block.index() - rows[low].first_block);
    return {run.copy, tile_of(run.copy, index), static_cast<std::uint32_t>(run.first_tile + index)};
  }
};

/// The sum of `length_of(tile)` over the first tiles of a bucket.
template <typename LengthOf>
WEIGHTCAST_HOST_DEVICE std::uint64_t sum_lengths(std::uint32_t tiles, LengthOf length_of) {
  PerThread<std::uint64_t> sums;
  Block::each_thread([&](unsigned thread) {
    for (std::uint32_t tile = thread; tile < tiles; tile += kThreadsPerBlock) {
      sums[thread] += length_of(tile);
    }
  });
  return Block::exclusive_sum(sums);
}

/// GPU memory that holds each tile's code until it is joined. Each code has a fixed offset,
/// whatever the lengths of the others.
struct CodeScratch {
  static constexpr std::size_t kSpareWords = 3;

  CodeLength* lengths;
  PatchWord* words;

  [[nodiscard]] static std::size_t bytes_for(std::size_t bucket_bytes, std::size_t tiles) {
    return (2 * (bucket_bytes + kRunAlignment)) + ((kSpareWords + 1) * tiles * sizeof(PatchWord));
  }

  static CodeScratch in(std::byte* memory, std::size_t tiles) {
    return {reinterpret_cast<CodeLength*>(memory), reinterpret_cast<PatchWord*>(memory) + tiles};
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE PatchWord* code_of(const TileGrid::Work& work) const {
    return words + (2 * (work.run.offset + work.tile.start) / sizeof(PatchWord)) +
           (kSpareWords * work.number);
  }
};

/// Codes each tile's changes, and advances the base. The base may be at the far end of PCIe, so it
/// is read once, and only the words that have changed are written.
struct EncodeLaunch {
  TileGrid grid;
  // Both are packed buckets, aligned and padded to `kRunAlignment`.
  const std::byte* present;
  std::byte* base;
  CodeScratch scratch;

  [[nodiscard]] unsigned blocks() const { return grid.blocks; }

  WEIGHTCAST_HOST_DEVICE void run(Block block) const {
    WEIGHTCAST_SHARED Shared shared;
    const TileGrid::Work work = grid.work_of(block);
    const std::int64_t offset = work.run.offset + work.tile.start;
    Block::exchange([&](unsigned thread) { compare(work.tile, offset, shared, thread); });
    const std::uint32_t length = with_value_type(work.tile, [&](auto value) {
      return encode<decltype(value)>(work.tile, present + offset, shared, scratch.code_of(work));
    });
    Block::each_thread([&](unsigned thread) {
      if (thread == 0) {
        scratch.lengths[work.number] = static_cast<CodeLength>(length);
      }
    });
  }

 private:
  static constexpr std::uint32_t kWordBytes = sizeof(Word);
  static constexpr std::uint32_t kWords = kPatchTileBytes / kWordBytes;
  static constexpr std::uint32_t kWordsPerThread = kWords / kThreadsPerBlock;

  struct Shared {
    std::array<Word, kWords> old;
    /// For each word, a bit for the first byte of each value that has changed.
    std::array<std::uint16_t, kWords> changed;
    /// The position after the last change of each thread that has any, in order, after a zero.
    std::array<std::uint32_t, kThreadsPerBlock + 1> ends;
  };

  WEIGHTCAST_HOST_DEVICE static std::uint32_t find_changed(const Word& one, const Word& other,
                                                           std::uint32_t shift) {
    std::uint32_t bytes = 0;
    for (std::uint32_t lane = 0; lane < one.lanes.size(); ++lane) {
      const Lane bits = one.lanes[lane] ^ other.lanes[lane];
      const Lane tops = (((bits & 0x7F7F'7F7FU) + 0x7F7F'7F7FU) | bits) & 0x8080'8080U;
      bytes |= ((tops * 0x0020'4081U) >> 28U) << (4 * lane);  // gathers the four top bits
    }
    bytes = shift > 0 ? (bytes | (bytes >> 1U)) & 0x5555U : bytes;
    return shift > 1 ? (bytes | (bytes >> 2U)) & 0x1111U : bytes;
  }

  /// Adjacent threads take adjacent words, and each has all of its loads in flight at once.
  WEIGHTCAST_HOST_DEVICE void compare(const PatchTile& tile, std::int64_t offset, Shared& shared,
                                      unsigned thread) const {
    std::array<Word, kWordsPerThread> old{};
    for (std::uint32_t sweep = 0; sweep < kWordsPerThread; ++sweep) {
      const std::uint32_t at = ((sweep * kThreadsPerBlock) + thread) * kWordBytes;
      if (at < tile.bytes) {
        old[sweep] = load_aligned<Word>(base + offset + at);
      }
    }
    for (std::uint32_t sweep = 0; sweep < kWordsPerThread; ++sweep) {
      shared.old[(sweep * kThreadsPerBlock) + thread] = old[sweep];
    }
    for (std::uint32_t word = thread; word < kWords; word += kThreadsPerBlock) {
      const std::uint32_t at = word * kWordBytes;
      std::uint32_t changed = 0;
      if (at < tile.bytes) {
        const auto next = load_aligned<Word>(present + offset + at);
        changed = low_bits(find_changed(shared.old[word], next, tile.shift),
                           least(tile.bytes - at, kWordBytes));
        if (changed != 0) {
          store_aligned(base + offset + at, next);
        }
      }
      shared.changed[word] = static_cast<std::uint16_t>(changed);
    }
  }

  /// Visits the changes in a thread's share of the tile. Gaps count from position `next`, and it
  /// returns the position after the last change.
  template <typename Value, typename Visitor>
  WEIGHTCAST_HOST_DEVICE static std::uint32_t for_each_change(const std::byte* values,
                                                              const Shared& shared, unsigned thread,
                                                              std::uint32_t next, Visitor visit) {
    const auto* old = reinterpret_cast<const std::byte*>(shared.old.data());
    for (std::uint32_t word = thread * kWordsPerThread; word < (thread + 1) * kWordsPerThread;
         ++word) {
      for (std::uint32_t changed = shared.changed[word]; changed != 0; changed &= changed - 1) {
        const std::uint32_t at = (word * kWordBytes) + lowest_one(changed);
        const auto position = static_cast<std::uint32_t>(at / sizeof(Value));
        visit(Change::between(position - next, load<Value>(old + at), load<Value>(values + at)));
        next = position + 1;
      }
    }
    return next;
  }

  /// Returns the code's length.
  template <typename Value>
  WEIGHTCAST_HOST_DEVICE static std::uint32_t encode(const PatchTile& tile, const std::byte* values,
                                                     Shared& shared, PatchWord* words) {
    PerThread<std::uint32_t> counts;
    PerThread<std::uint32_t> widths;
    PerThread<std::uint32_t> ends;
    PerThread<std::uint32_t> ranks;  // among the threads that have changes
    Block::each_thread([&](unsigned thread) {
      ends[thread] = for_each_change<Value>(values, shared, thread, 0, [&](const Change& change) {
        ++counts[thread];
        widths[thread] += change.width;
      });
      ranks[thread] = ends[thread] > 0 ? 1 : 0;
    });
    const std::uint32_t changes = Block::exclusive_sum(counts);
    if (changes == 0) {
      return 0;
    }
    const TileCode code = TileCode::choose(tile, changes, Block::exclusive_sum(widths));
    Block::exclusive_sum(ranks);
    Block::exchange([&](unsigned thread) {
      if (thread == 0) {
        shared.ends[0] = 0;
      }
      if (ends[thread] > 0) {
        shared.ends[ranks[thread] + 1] = ends[thread];
      }
    });
    const auto for_own_changes = [&](unsigned thread, auto visit) {
      for_each_change<Value>(values, shared, thread, shared.ends[ranks[thread]], visit);
    };

    PerThread<std::uint32_t> unary;
    PerThread<std::uint32_t> binary;
    Block::each_thread([&](unsigned thread) {
      for_own_changes(thread, [&](const Change& change) {
        const CodeBits bits = code.bits_of(change);
        unary[thread] += bits.unary;
        binary[thread] += bits.binary;
      });
    });
    const std::uint32_t length =
        TileCode::length_of({Block::exclusive_sum(unary), Block::exclusive_sum(binary)});
    Block::exchange([&](unsigned thread) {
      for (std::size_t word = thread; word < patch_words(length); word += kThreadsPerBlock) {
        words[word] = 0;
      }
    });
    Block::each_thread([&](unsigned thread) {
      if (thread == 0) {
        code.write_header(words);
      }
      CodeBits at{TileCode::kHeaderBits + unary[thread], (8 * length) - binary[thread]};
      for_own_changes(thread, [&](const Change& change) { code.write(change, words, at); });
    });
    return length;
  }
};

/// Joins the codes that an `EncodeLaunch` has left into a patch, if that fits.
struct JoinLaunch {
  TileGrid grid;
  CodeScratch scratch;
  std::byte* patch;  ///< aligned like a `CodeLength`
  std::uint32_t room;
  std::uint32_t* length;  ///< receives the patch's, even if that exceeds `room`

  [[nodiscard]] unsigned blocks() const { return grid.blocks; }

  WEIGHTCAST_HOST_DEVICE void run(Block block) const {
    const TileGrid::Work work = grid.work_of(block);
    const auto length_of = [&](std::uint32_t tile) { return scratch.lengths[tile]; };
    const std::uint64_t directory = grid.blocks * sizeof(CodeLength);
    const std::uint64_t start = directory + sum_lengths(work.number, length_of);
    const std::uint64_t end = directory + sum_lengths(grid.blocks, length_of);
    Block::each_thread([&](unsigned thread) {
      if (block.index() == 0 && thread == 0) {
        *length = end == directory ? 0 : static_cast<std::uint32_t>(least(end, UINT32_MAX));
      }
      if (end > room) {
        return;
      }
      const CodeLength own = length_of(work.number);
      if (thread == 0) {
        store(patch + (work.number * sizeof(CodeLength)), own);
      }
      const auto* code = reinterpret_cast<const std::byte*>(scratch.code_of(work));
      for (std::uint32_t at = thread; at < own; at += kThreadsPerBlock) {
        patch[start + at] = code[at];
      }
    });
  }
};

/// Writes a patch into runs that are not cast. Whatever it holds, nothing outside them is touched.
struct ApplyLaunch {
  TileGrid grid;
  Patch patch;

  [[nodiscard]] unsigned blocks() const { return grid.blocks; }

  WEIGHTCAST_HOST_DEVICE void run(Block block) const {
    const TileGrid::Work work = grid.work_of(block);
    const auto length_of = [&](std::uint32_t tile) { return patch.length_of(tile); };
    const CodedTile coded =
        patch.open(work.tile, length_of(work.number), sum_lengths(work.number, length_of));
    if (coded.code.changes == 0) {
      return;
    }

    // Each thread takes an equal share of the changes. Its unary parts follow two ones for each
    // earlier change. Reading those tells where its binary parts are, and reading both, its values.
    const std::uint32_t share = (coded.code.changes + kThreadsPerBlock - 1) / kThreadsPerBlock;
    PerThread<CodeBits> first;
    find_unary_parts(coded, share, first);
    const auto read_own = [&](unsigned thread, auto visit) {
      CodeBits at = first[thread];
      Change change{};
      const std::int64_t end = least((thread + 1) * share, coded.code.changes);
      for (std::uint32_t i = thread * share; i < end && coded.code.read(coded.words, at, change);
           ++i) {
        visit(change);
      }
    };

    PerThread<std::uint32_t> binary;
    Block::each_thread([&](unsigned thread) {
      read_own(thread, [&](const Change& change) {
        binary[thread] += coded.code.remainder_bits + change.width;
      });
    });
    Block::exclusive_sum(binary);

    PerThread<std::uint32_t> next;
    Block::each_thread([&](unsigned thread) {
      first[thread].binary -= least(binary[thread], first[thread].binary);
      read_own(thread, [&](const Change& change) { next[thread] += change.gap + 1; });
    });
    Block::exclusive_sum(next);

    Block::each_thread([&](unsigned thread) {
      read_own(thread, [&](const Change& change) {
        const std::uint32_t position = next[thread] + change.gap;
        next[thread] = position + 1;
        if (position < work.tile.values()) {
          std::byte* value = address_in(work.run, work.tile.start + (position << work.tile.shift));
          with_value_type(work.tile, [&](auto type) { change.apply_to<decltype(type)>(value); });
        }
      });
    });
  }

 private:
  WEIGHTCAST_HOST_DEVICE static std::uint32_t count_ones(PatchWord bits) {
#ifdef __CUDA_ARCH__
    return __popcll(bits);
#else
    return __builtin_popcountll(bits);
#endif
  }

  /// Gives each thread the place of its first unary part, and that of the tile's first binary part.
  WEIGHTCAST_HOST_DEVICE static void find_unary_parts(const CodedTile& coded, std::uint32_t share,
                                                      PerThread<CodeBits>& first) {
    const std::uint32_t begin = coded.first.unary;
    const std::uint32_t end = coded.first.binary;
    // Each thread counts the ones in so many bits of the code.
    const std::uint32_t slice =
        (((end - begin) / (kThreadsPerBlock * kPatchWordBits)) + 1) * kPatchWordBits;
    PerThread<std::uint32_t> ones;
    Block::each_thread([&](unsigned thread) {
      const std::int64_t stop = least(begin + ((thread + 1) * slice), end);
      for (std::uint32_t at = begin + (thread * slice); at < stop; at += kPatchWordBits) {
        ones[thread] += count_ones(bits_at(coded.words, at));
      }
    });
    Block::exclusive_sum(ones);
    WEIGHTCAST_SHARED std::array<std::uint32_t, kThreadsPerBlock> ones_before;
    Block::exchange([&](unsigned thread) { ones_before[thread] = ones[thread]; });

    const auto after_ones = [&](std::uint32_t count) {
      std::uint32_t low = 0;
      for (std::uint32_t step = kThreadsPerBlock / 2; step > 0; step /= 2) {
        low += ones_before[low + step] < count ? step : 0;
      }
      count -= ones_before[low];
      for (std::uint32_t at = begin + (low * slice); at < end; at += kPatchWordBits) {
        PatchWord bits = bits_at(coded.words, at);
        if (count <= count_ones(bits)) {
          for (; count > 1; --count) {
            bits &= bits - 1;
          }
          return at + lowest_one(bits) + 1;
        }
        count -= count_ones(bits);
      }
      return end;
    };
    Block::each_thread([&](unsigned thread) {
      const std::uint32_t before = thread * share;
      const bool must_search = before > 0 && before < coded.code.changes;
      first[thread] = {must_search ? after_ones(2 * before) : begin, end};
    });
  }
};

}  // namespace weightcast::kernels
