// Moves boxes between strided tensors and the packed bytes of a bucket.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "weightcast/tensor.hpp"

namespace weightcast::kernels {

/// A run of a box's elements, in row-major order, and its place in a bucket.
struct Run {
  Shape extent;             ///< of the box
  std::int64_t first = 0;   ///< element of the box at which the run starts
  std::int64_t count = 0;   ///< at least 1
  std::int64_t offset = 0;  ///< in the bucket, in bytes: a multiple of `kRunAlignment`
};

/// One row of a copy table, bound to an address. Trivially copyable, so that a GPU can read it.
struct Copy {
  std::byte* origin = nullptr;  ///< the box's first element

  // The rest does not depend on the address. Only the kernels write it.
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t offset = 0;
  /// Innermost first, and merged where memory allows. Dimension 0 is a row.
  std::array<std::int64_t, kMaxDims> extent{};
  std::array<std::int64_t, kMaxDims> stride{};  ///< in bytes
  std::uint8_t dims = 0;
  std::uint8_t packed_size = 0;
  DType held{};
  DType packed{};

  // Set these before taking a digest, to scan the run for bad values in the same pass.
  bool is_scanned = false;
  DType kept{};  ///< to which receivers cast the packed elements
};

/// The kinds of value that a run holds and that must not be served.
using Flaws = std::uint32_t;
inline constexpr Flaws kNan = 1;
inline constexpr Flaws kInfinite = 2;
inline constexpr Flaws kOverflow = 4;  ///< finite as it is held, but not once it is packed or kept

struct Scan {
  std::uint64_t digest = 0;
  Flaws flaws = 0;
};

/// `strides` are in elements of `held`, the tensor's dtype. The bucket holds `packed`. Throws
/// UsageError if the run is misaligned or leaves its box, or if the dtypes are not convertible.
[[nodiscard]] Copy make_copy(std::byte* origin, const Shape& strides, DType held, DType packed,
                             const Run& run);

/// The same run as it lies in `bucket`, where it has the same digest and is quicker to read.
[[nodiscard]] Copy as_packed(const Copy& copy, std::byte* bucket);

/// Where the tensor holds the whole run just as a bucket would, or null.
[[nodiscard]] std::byte* contiguous_run(const Copy& copy);

/// Whether a copy can turn one dtype into the other. Casts are among float32, bfloat16 and float16,
/// and give the same bits as torch.
[[nodiscard]] bool convertible(DType from, DType to);

/// The offset just past the copy's bytes in its bucket.
[[nodiscard]] constexpr std::int64_t end_of(const Copy& copy) {
  return copy.offset + (copy.count * copy.packed_size);
}

enum class Direction : std::uint8_t { pack, unpack };

/// Whether the host writes long rows with ordinary or non-temporal stores.
enum class Stores : std::uint8_t {
  cached,
  streamed,  ///< non-temporal: another core reads memory faster than a distant core's cache
};

/// These two run on the host, and touch no byte between runs. Unpacking uses non-temporal stores,
/// since no cache holds a model. `digests` is empty, or receives the digest of each copy. A run
/// whose place in the bucket is the tensor itself is only digested.
void pack(std::span<const Copy> copies, std::byte* bucket, std::span<std::uint64_t> digests = {},
          Stores stores = Stores::cached);
void unpack(std::span<const Copy> copies, const std::byte* bucket,
            std::span<std::uint64_t> digests = {});

}  // namespace weightcast::kernels
