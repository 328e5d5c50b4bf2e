#include "layout/host.hpp"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

#include "base/bytes.hpp"
#include "base/tensor.hpp"

namespace weightcast::layouts {
namespace {

thread_local int aten_only = 0;

}  // namespace

AtenOnly::AtenOnly() { ++aten_only; }
AtenOnly::~AtenOnly() { --aten_only; }
bool AtenOnly::is_on() { return aten_only > 0; }

namespace host {
namespace {

using kernels::host::Kernels;
using kernels::host::Matrix;
using kernels::host::RowGroup;
using kernels::host::Rows;

/// A multiple of the usual blocks' rows, and of a cache line once transposed.
constexpr std::int64_t kBandRows = 128;
/// A smaller task is not worth waking a thread for.
constexpr std::int64_t kLeastTaskElements = std::int64_t{1} << 18U;

const Kernels* available_kernels() {
  return AtenOnly::is_on() ? nullptr : kernels::host::find_kernels();
}

/// Whether `stack` is in host memory, with adjacent elements along `dim`.
bool runs_along(const at::Tensor& stack, std::int64_t dim) {
  return stack.is_cpu() && stack.dim() == 3 && stack.numel() > 0 &&
         (stack.stride(dim) == 1 || stack.size(dim) == 1);
}

bool is_quantisable(const at::Tensor& weight, Block block) {
  return kBandRows % block.rows == 0 && runs_along(weight, 2) &&
         is_wide_float(to_dtype(weight.scalar_type()));
}

/// Whether `stack` can take one element of `type` for each block of `weight`.
bool receives(const at::Tensor& stack, at::ScalarType type, const at::Tensor& weight, Block block) {
  return (runs_along(stack, 2) || runs_along(stack, 1)) && stack.scalar_type() == type &&
         Shape(stack.sizes()) == in_blocks(weight.sizes(), block);
}

/// Some rows of one matrix in a stack.
struct Band {
  std::int64_t matrix = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
};

/// A stack's memory. Unlike a tensor's accessors, it costs nothing in an inner loop.
class Stack {
 public:
  explicit Stack(const at::Tensor& tensor)
      : data_(static_cast<std::byte*>(tensor.data_ptr())),
        strides_(tensor.strides()),
        size_(tensor.element_size()),
        columns_(tensor.size(2)),
        dtype_(to_dtype(tensor.scalar_type())),
        transposed_(!runs_along(tensor, 2)) {}

  [[nodiscard]] std::byte* row(std::int64_t matrix, std::int64_t row) const {
    return data_ + (((matrix * strides_[0]) + (row * strides_[1])) * size_);
  }
  [[nodiscard]] float* floats(std::int64_t matrix, std::int64_t index) const {
    return reinterpret_cast<float*>(row(matrix, index));
  }
  [[nodiscard]] Matrix read(const Band& band) const {
    return {row(band.matrix, band.first_row), strides_[1] * size_, band.rows, columns_, dtype_};
  }
  /// The band's place in a transposed view, where each column is a row of memory.
  [[nodiscard]] Rows columns(const Band& band) const {
    return {row(band.matrix, band.first_row), strides_[2] * size_};
  }

  /// Has `fill` write the band's rows: directly, or into `buffer` if they must be transposed.
  void write(const Kernels& kernels, const Band& band, Bytes& buffer, const auto& fill) const {
    if (!transposed_) {
      fill(Rows{row(band.matrix, band.first_row), strides_[1] * size_});
      return;
    }
    const std::int64_t stride = columns_ * size_;
    buffer.resize(std::max<std::size_t>(buffer.size(), band.rows * stride));
    fill(Rows{buffer.data(), stride});
    kernels.transpose({buffer.data(), stride, band.rows, columns_, dtype_}, columns(band));
  }

 private:
  std::byte* data_;
  Shape strides_;
  std::int64_t size_;
  std::int64_t columns_;
  DType dtype_;
  bool transposed_;
};

/// Visits the bands of a stack of `shape`. Each thread works with its own copy of `visit`, so that
/// what it captures by value serves as that thread's scratch.
void for_each_band(const Shape& shape, const auto& visit) {
  const std::int64_t bands = divide_up(shape[1], kBandRows);
  const std::int64_t grain = divide_up(kLeastTaskElements, kBandRows * shape[2]);
  at::parallel_for(0, shape[0] * bands, grain, [&](std::int64_t begin, std::int64_t end) {
    auto own = visit;
    for (std::int64_t index = begin; index < end; ++index) {
      const std::int64_t first_row = index % bands * kBandRows;
      own(Band{index / bands, first_row, std::min(kBandRows, shape[1] - first_row)});
    }
  });
}

/// Visits the band one row of blocks at a time.
void for_each_strip(const Band& band, Block block, const auto& visit) {
  for (std::int64_t done = 0; done < band.rows; done += block.rows) {
    visit(Band{band.matrix, band.first_row + done, std::min(block.rows, band.rows - done)});
  }
}

/// The canonical row that FlashInfer keeps at `row`, or nothing for padding.
std::optional<std::int64_t> source_row(std::int64_t row, bool gated, std::int64_t canonical_rows) {
  const std::int64_t shuffled = (row / 32 * 32) + (row % 8 * 4) + (row % 32 / 8);
  if (!gated) {
    return shuffled;
  }
  const std::int64_t half = canonical_rows / 2;
  if (shuffled / 2 >= half) {
    return std::nullopt;
  }
  return (shuffled / 2) + (shuffled % 2 == 0 ? half : 0);
}

}  // namespace

bool copy_transposed(const at::Tensor& to, const at::Tensor& from) {
  const Kernels* kernels = available_kernels();
  if (kernels == nullptr || to.sizes() != from.sizes() || to.dtype() != from.dtype() ||
      from.element_size() > 4) {
    return false;
  }
  const bool flip = runs_along(from, 1) && runs_along(to, 2);
  if (!flip && !(runs_along(from, 2) && runs_along(to, 1))) {
    return false;
  }
  const at::Tensor rows = flip ? from.transpose(1, 2) : from;
  const Stack source(rows);
  const Stack target(flip ? to.transpose(1, 2) : to);
  for_each_band(rows.sizes(), [&](const Band& band) {
    kernels->transpose(source.read(band), target.columns(band));
  });
  return true;
}

bool move_blocks(Toward toward, bool gated, const at::Tensor& experts, const at::Tensor& runtime) {
  const Kernels* kernels = available_kernels();
  if (kernels == nullptr || !runs_along(experts, 2) || !runtime.is_cpu() ||
      !runtime.is_contiguous()) {
    return false;
  }
  const Shape shape = runtime.sizes();
  const Stack source(experts);
  const Stack target(runtime.flatten(1, 2));
  const std::int64_t source_rows = experts.size(1);
  const std::int64_t row_bytes = experts.size(2) * experts.element_size();
  const auto move = toward == Toward::runtime ? kernels->rows_to_blocks : kernels->blocks_to_rows;

  for_each_band({shape[0], shape[2], shape[1] * shape[3]}, [&](const Band& band) {
    for_each_strip(band, {.rows = RowGroup::kRows}, [&](const Band& strip) {
      RowGroup group{
          .row_bytes = row_bytes,
          .blocks = {target.row(strip.matrix, strip.first_row), shape[2] * RowGroup::kPieceBytes},
          .block_count = shape[1]};
      for (std::int64_t i = 0; i < RowGroup::kRows; ++i) {
        const auto row = source_row(strip.first_row + i, gated, source_rows);
        group.rows[i] = row ? source.row(strip.matrix, *row) : nullptr;
      }
      move(group);
    });
  });
  return true;
}

bool find_largest(const at::Tensor& weight, Block block, const at::Tensor& largest) {
  const Kernels* kernels = available_kernels();
  if (kernels == nullptr || !is_quantisable(weight, block)) {
    return false;
  }
  const Stack source(weight);
  const Stack target(largest);
  for_each_band(weight.sizes(), [&](const Band& band) {
    for_each_strip(band, block, [&](const Band& strip) {
      kernels->largest(source.read(strip), block.columns,
                       target.floats(strip.matrix, strip.first_row / block.rows));
    });
  });
  return true;
}

bool to_fp8(const at::Tensor& weight, const at::Tensor& scales, Block block, Scaling scaling,
            const at::Tensor& codes) {
  const Kernels* kernels = available_kernels();
  if (kernels == nullptr || !is_quantisable(weight, block) || !runs_along(scales, 2) ||
      !receives(codes, at::kFloat8_e4m3fn, weight, {1, 1})) {
    return false;
  }
  const Stack source(weight);
  const Stack factors(scales);
  const Stack target(codes);
  for_each_band(weight.sizes(), [&, buffer = Bytes()](const Band& band) mutable {
    target.write(*kernels, band, buffer, [&](Rows to) {
      for_each_strip(band, block, [&](const Band& strip) {
        kernels->to_fp8(source.read(strip), block.columns,
                        factors.floats(strip.matrix, strip.first_row / block.rows), scaling,
                        {to.data + ((strip.first_row - band.first_row) * to.stride), to.stride});
      });
    });
  });
  return true;
}

std::optional<bool> to_int4(const at::Tensor& weight, const at::Tensor& packed,
                            const at::Tensor& scales) {
  const Kernels* kernels = available_kernels();
  if (kernels == nullptr || !is_quantisable(weight, plan::kInt4Group) ||
      !receives(packed, at::kInt, weight, plan::kInt4Word) ||
      !receives(scales, weight.scalar_type(), weight, plan::kInt4Group)) {
    return std::nullopt;
  }
  const Stack source(weight);
  const Stack words(packed);
  const Stack factors(scales);
  std::atomic<bool> finite = true;
  for_each_band(weight.sizes(), [&, buffers = std::array<Bytes, 2>()](const Band& band) mutable {
    words.write(*kernels, band, buffers[0], [&](Rows to_words) {
      factors.write(*kernels, band, buffers[1], [&](Rows to_scales) {
        if (!kernels->to_int4(source.read(band), to_words, to_scales)) {
          finite = false;
        }
      });
    });
  });
  return finite.load();
}

}  // namespace host
}  // namespace weightcast::layouts
