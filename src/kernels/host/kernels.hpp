// The layouts' inner loops, vectorised for the host. Each runs on the calling thread, needs no
// alignment, and gives the same bytes as the ATen form in src/layout. Strides are in bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "weightcast/tensor.hpp"

namespace weightcast::kernels::host {

/// A matrix to read. The elements of a row are adjacent.
struct Matrix {
  const std::byte* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  DType dtype = DType::bfloat16;
};

/// The destination of a matrix.
struct Rows {
  std::byte* data = nullptr;
  std::int64_t stride = 0;
};

/// How an element x and its scale s give the value that is rounded to FP8.
enum class Scaling : std::uint8_t {
  reciprocal,         ///< x * (1 / s)
  quotient,           ///< x / s
  bfloat16_quotient,  ///< x / s, rounded to bfloat16
};

/// Rows that are cut into pieces. Block b holds piece b of each row in turn, and zeros for a null
/// row and beyond `row_bytes`.
struct RowGroup {
  static constexpr std::int64_t kRows = 32;
  static constexpr std::int64_t kPieceBytes = 128;

  std::array<std::byte*, kRows> rows{};
  std::int64_t row_bytes = 0;
  Rows blocks;
  std::int64_t block_count = 0;
};

/// The quantisers read bfloat16, float16 or float32.
struct Kernels {
  /// For elements of 1, 2 or 4 bytes.
  void (*transpose)(const Matrix& from, Rows to);

  void (*rows_to_blocks)(const RowGroup& group);
  void (*blocks_to_rows)(const RowGroup& group);

  /// The largest magnitude in each `block_columns` columns of all the rows. It is not finite if an
  /// element is not.
  void (*largest)(const Matrix& from, std::int64_t block_columns, float* to);

  /// Finite elements to float8_e4m3fn, with a scale for each `block_columns` columns.
  void (*to_fp8)(const Matrix& from, std::int64_t block_columns, const float* scales,
                 Scaling scaling, Rows to);

  /// Whole groups of 32 columns to nibbles, and to scales in their own dtype. Returns whether every
  /// element was finite.
  bool (*to_int4)(const Matrix& from, Rows packed, Rows scales);
};

/// The kernels for this CPU, or null if there are none: they need AVX2 and F16C.
[[nodiscard]] const Kernels* find_kernels();

}  // namespace weightcast::kernels::host
