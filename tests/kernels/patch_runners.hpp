// Makes and applies patches with the host's code or with a GPU's grid. Each buffer has just the
// size that the code is promised, so that a sanitizer sees any overrun.
#pragma once

#include <optional>

#include "base/bytes.hpp"
#include "kernels/patch.hpp"
#include "kernels/patch_grid.hpp"
#include "support/grid.hpp"

namespace weightcast::kernels {

struct HostPatches {
  static std::optional<Bytes> make(std::span<const Copy> copies, Bytes& base, std::size_t room) {
    Bytes patch(room);
    std::vector<std::uint64_t> digests(copies.size());
    const auto length = PatchMaker().make(copies, base.data(), patch, digests);
    return length ? std::optional(Bytes(patch.data(), patch.data() + *length)) : std::nullopt;
  }

  static void apply(const Patch& patch, std::span<const PatchRun> runs) {
    for (const PatchRun& run : runs) {
      std::ignore = apply_patch(patch, run);
    }
  }
};

class GridPatches {
 public:
  static std::optional<Bytes> make(std::span<const Copy> copies, Bytes& base, std::size_t room) {
    Bytes present = base;
    pack(copies, present.data());
    Table table;
    const TileGrid grid = grid_over(number_tiles(copies), table);
    Bytes memory(CodeScratch::bytes_for(end_of(copies.back()), grid.blocks), std::byte{0xFF});
    const CodeScratch scratch = CodeScratch::in(memory.data(), grid.blocks);
    Bytes patch(room);
    std::uint32_t length = 0;
    test::run_grid(EncodeLaunch{grid, present.data(), base.data(), scratch});
    test::run_grid(
        JoinLaunch{grid, scratch, patch.data(), static_cast<std::uint32_t>(room), &length});
    return length <= room ? std::optional(Bytes(patch.data(), patch.data() + length))
                          : std::nullopt;
  }

  static void apply(const Patch& patch, std::span<const PatchRun> runs) {
    Table table;
    test::run_grid(ApplyLaunch{grid_over(runs, table), patch});
  }

 private:
  using Table = std::vector<TileGrid::Row>;

  static TileGrid grid_over(std::span<const PatchRun> runs, Table& table) {
    return TileGrid::over(runs, [&](auto rows) {
      table.assign(rows.begin(), rows.end());
      return table.data();
    });
  }
};

/// The bucket that the copies pack, padded to whole words.
inline Bytes bucket_of(std::span<const Copy> copies) {
  Bytes bucket((end_of(copies.back()) + kRunAlignment - 1) / kRunAlignment * kRunAlignment);
  pack(copies, bucket.data());
  return bucket;
}

template <typename Runner>
void apply_with(std::span<const std::byte> bytes, std::span<const Copy> copies) {
  std::vector<PatchWord> words(patch_words(bytes.size()), ~PatchWord{0});
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(words)).begin());
  const std::vector<PatchRun> runs = number_tiles(copies);
  Runner::apply({words.data(), static_cast<std::uint32_t>(bytes.size()), count_tiles(runs)}, runs);
}

}  // namespace weightcast::kernels
