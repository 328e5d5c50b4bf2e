// Makes and applies patches on the host. `kernels/patch_format.hpp` has their format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/copy.hpp"
#include "kernels/patch_format.hpp"

namespace weightcast::kernels {

/// Numbers the tiles of all of a bucket's copies, which are in its order. Copies with one offset
/// are destinations of one run, and share their tiles.
[[nodiscard]] std::vector<PatchRun> number_tiles(std::span<const Copy> copies);

/// How many tiles the bucket of these runs has.
[[nodiscard]] inline std::uint32_t count_tiles(std::span<const PatchRun> runs) {
  return runs.empty() ? 0 : runs.back().first_tile + count_tiles(runs.back().copy);
}

/// Holds the scratch memory for making patches.
class PatchMaker {
 public:
  /// Makes `base` the bucket that packing the copies would give, and writes the patch that would do
  /// the same. Returns its length, or nothing if it does not fit. `digests` receives the digest of
  /// each copy's bytes in `base`.
  [[nodiscard]] std::optional<std::size_t> make(std::span<const Copy> copies, std::byte* base,
                                                std::span<std::byte> patch,
                                                std::span<std::uint64_t> digests);

 private:
  struct Sample {
    bool surely_overflows = false;
    /// How many of the first copy's leading elements the sample has left in `packed_`.
    std::int64_t elements_packed = 0;
  };

  /// Recognises a bucket of mostly new values several times sooner than encoding it would. Sampling
  /// stops once the values so far overflow `room`, or may fit in half of their bytes.
  Sample take_sample(std::span<const Copy> copies, const std::byte* base, std::size_t room);
  /// Returns the copy's packed bytes: in its tensor if that holds them so, and else in `packed_`,
  /// which already begins with `elements_packed` of the copy's elements.
  const std::byte* packed_bytes(const Copy& copy, std::int64_t elements_packed = 0);
  /// Advances one tile of the base, and returns its code. `rest` is the run's bytes from there on.
  template <typename Value>
  std::span<const std::byte> encode(const PatchTile& tile, const std::byte* present,
                                    std::byte* base, std::size_t rest);

  std::vector<std::byte> packed_;
  std::vector<Change> changes_;
  std::vector<PatchWord> code_;
};

/// Writes a patch into a run of a host tensor that is not cast, and returns the run's digest.
/// Whatever the patch holds, nothing outside the run is touched, so the digest shows any damage.
[[nodiscard]] std::uint64_t apply_patch(const Patch& patch, const PatchRun& run);

}  // namespace weightcast::kernels
