// Describes how floats become codes and scales. docs/layouts.md gives the formulas, and
// weightcast/layouts.hpp applies them. Nothing here needs LibTorch.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast {

/// All that decides the bytes of a quantised matrix. Each matrix of a stack is quantised alone.
///
///     Quantisation{Quantisation::Format::int8, {1, Quantisation::Block::kAll}}
///     Quantisation{Quantisation::Format::nvfp4, {1, 16}, Quantisation::Convention::modelopt}
struct Quantisation {
  /// The elements of a matrix that belong together, such as those with one scale.
  struct Block {
    /// A side that is as long as the matrix's.
    static constexpr std::int64_t kAll = std::int64_t{1} << 60;

    std::int64_t rows = 1;
    std::int64_t columns = 1;

    bool operator==(const Block&) const = default;
  };

  /// Every format is symmetric. The first column of a packed element is in its lowest bits.
  enum class Format : std::uint8_t {
    fp8,        ///< float8_e4m3fn codes
    fp8_ue8m0,  ///< the same, with float32 scales that are powers of two
    int8,       ///< int8 codes
    int4,       ///< eight codes in an int32
    mxfp8,      ///< float8_e4m3fn codes, and an E8M0 scale, as uint8, for 32 columns
    mxfp4,      ///< two E2M1 codes in a uint8, and an E8M0 scale, as uint8, for 32 columns
    nvfp4,      ///< two E2M1 codes in a uint8, an E4M3 scale for 16 columns, and a global scale
  };

  /// The library whose rounding and tensor names are followed.
  enum class Convention : std::uint8_t {
    compressed_tensors,  ///< every format but `fp8_ue8m0`
    slime,               ///< `fp8`, `fp8_ue8m0` and `int4`
    modelopt,            ///< `mxfp8` and `nvfp4`
    torchao,             ///< `mxfp8`, `mxfp4` and `nvfp4`
  };

  Format format = Format::fp8;
  /// What one scale covers: {128, 128}, a group {1, 32}, a channel {1, kAll}, or the whole matrix
  /// {kAll, kAll}. The integer formats take blocks of one row, and `int8` also the whole matrix.
  /// Only FP8 blocks may be incomplete, and only at the end of a checkpoint tensor. An INT4 group
  /// is a multiple of 8 columns.
  Block block = {128, 128};
  Convention convention = Convention::compressed_tensors;
  /// The dtype in which the scales are stored. `fp8`, `int8` and `int4` take any of bfloat16,
  /// float16 and float32, and by default the weight's, except that slime's FP8 scales are float32.
  /// Each other format has only one.
  std::optional<DType> scale_dtype = std::nullopt;

  /// Throws UsageError, with what to use instead, unless the fields go together.
  void check() const;

  /// Whether the bytes depend on the largest magnitude in the whole matrix, as they do for `nvfp4`
  /// and for one scale for each matrix.
  [[nodiscard]] bool needs_largest() const;

  /// The codes, the scales and, for `nvfp4`, the global scale, named as the convention's
  /// checkpoints name them. What belongs to a whole matrix is [1], or [E] for a stack. Throws
  /// UsageError for a weight that cannot be quantised in this way.
  [[nodiscard]] std::vector<TensorSpec> outputs(const TensorSpec& weight) const;

  bool operator==(const Quantisation&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Quantisation& quantisation);  ///< `fp8-block`

}  // namespace weightcast
