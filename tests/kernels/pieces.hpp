// Random runs of strided tensors, and a naive reference for packing them.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "base/bytes.hpp"
#include "kernels/copy_kernels.hpp"
#include "kernels/move.hpp"
#include "support/grid.hpp"

namespace weightcast::kernels {

inline constexpr auto kFloats = std::to_array({DType::float32, DType::bfloat16, DType::float16});

template <typename Visitor>
void with_torch_type(DType dtype, Visitor visit) {
  if (dtype == DType::float32) {
    visit(float{});
  } else if (dtype == DType::bfloat16) {
    visit(c10::BFloat16{});
  } else {
    visit(c10::Half{});
  }
}

/// One element, cast as torch's scalar types do it.
inline void convert(std::byte* to, DType target, const std::byte* from, DType source) {
  if (target == source) {
    std::memcpy(to, from, size_of(source));
    return;
  }
  with_torch_type(source, [&](auto value) {
    std::memcpy(&value, from, sizeof value);
    with_torch_type(target, [&](auto cast) {
      cast = static_cast<float>(value);
      std::memcpy(to, &cast, sizeof cast);
    });
  });
}

/// A run of a strided tensor that has its own storage.
struct Piece {
  Bytes storage;
  std::int64_t origin = 0;  ///< in bytes
  Shape strides;
  DType held{};
  DType packed{};
  Run run;

  [[nodiscard]] Copy copy() { return make_copy(&storage[origin], strides, held, packed, run); }

  /// The naive reference: finds each element afresh.
  void move(Direction direction, Bytes& bucket) {
    for (std::int64_t i = 0; i < run.count; ++i) {
      std::int64_t at = origin;
      std::int64_t rest = run.first + i;
      for (std::size_t dim = strides.size(); dim-- > 0; rest /= run.extent[dim]) {
        at += rest % run.extent[dim] * strides[dim] * size_of(held);
      }
      std::byte* in_bucket = &bucket[run.offset + (i * size_of(packed))];
      if (direction == Direction::pack) {
        convert(in_bucket, packed, &storage[at], held);
      } else {
        convert(&storage[at], held, in_bucket, packed);
      }
    }
  }
};

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(random_() % bound); }
  bool one_in(std::int64_t odds) { return below(odds) == 0; }

  Bytes bytes(std::int64_t count) {
    Bytes result(count);
    std::ranges::generate(result, [&] { return static_cast<std::byte>(random_()); });
    return result;
  }

  /// Permuted, padded and sometimes, for a source, broadcast.
  Piece piece(Direction direction, std::int64_t offset) {
    Piece piece;
    const bool casts = one_in(3);
    piece.held = casts ? kFloats.at(below(3)) : static_cast<DType>(below(12));
    piece.packed = casts ? kFloats.at(below(3)) : piece.held;

    const std::int64_t dims = below(kMaxDims + 1);
    Shape& extent = piece.run.extent;
    for (std::int64_t dim = 0; dim < dims; ++dim) {
      extent.push_back(1 + below(dims <= 2 ? 150 : 24 / dims));
    }
    std::vector<std::int64_t> order(dims);
    std::iota(order.rbegin(), order.rend(), 0);
    if (one_in(2)) {
      std::ranges::shuffle(order, random_);
    }
    piece.strides = Shape::zeros(dims);
    std::int64_t span = one_in(5) ? 2 : 1;
    for (const std::int64_t dim : order) {
      piece.strides[dim] = direction == Direction::pack && one_in(8) ? 0 : span;
      span *= extent[dim] + (one_in(3) ? below(4) : 0);
    }
    piece.origin = (one_in(2) ? below(16) : 0) * size_of(piece.held);
    piece.storage = bytes(piece.origin + (span * size_of(piece.held)));

    const bool whole = one_in(2);
    piece.run.first = whole ? 0 : below(extent.elements());
    piece.run.count = whole ? extent.elements() : 1 + below(extent.elements() - piece.run.first);
    piece.run.offset = offset;
    return piece;
  }

  /// Several tiles of a tensor that is aligned as real ones are, or that misses that in one way.
  Piece large_piece(std::int64_t offset) {
    Piece piece;
    const bool casts = one_in(2);
    piece.held = casts ? kFloats.at(below(3)) : static_cast<DType>(below(12));
    piece.packed = casts ? kFloats.at(below(3)) : piece.held;
    const auto seldom = [&] { return one_in(8) ? 1 << below(4) : 0; };

    const std::int64_t width = (16 * (1 + below(24))) + seldom();
    const std::int64_t height = 1 + below(80'000 / size_of(piece.packed) / width);
    const std::int64_t depth = 1 + below(3);
    const bool transposes = one_in(3);
    const std::int64_t pitch = (transposes ? height : width) + (16 * below(2)) + seldom();
    const std::int64_t slice = (pitch * (transposes ? width : height)) + (16 * below(2)) + seldom();
    piece.run.extent = {depth, height, width};
    piece.strides = transposes ? Shape{slice, 1, pitch} : Shape{slice, pitch, 1};
    piece.origin = seldom() * size_of(piece.held);
    piece.storage = bytes(piece.origin + (depth * slice * size_of(piece.held)));

    const std::int64_t elements = piece.run.extent.elements();
    piece.run.first = (16 * below(1 + (elements / 64))) + seldom();
    piece.run.count = elements - piece.run.first - below(1 + (elements / 8));
    piece.run.offset = offset;
    return piece;
  }

 private:
  std::mt19937 random_;
};

/// Runs a kernel's whole grid on the host, and returns what it finds in each copy.
template <typename Kernel>
std::vector<Scan> run_kernel(std::span<const Copy> copies, std::byte* bucket = nullptr,
                             std::int64_t max_bytes = kMaxRunBytes) {
  const TileTable table(copies, max_bytes);
  std::vector<std::uint64_t> sums(copies.size());
  std::vector<Flaws> flaws(copies.size());
  test::run_grid(Kernel{table.at(table.bytes().data()), bucket, sums.data(), flaws.data()});
  std::vector<Scan> scans;
  scans.reserve(copies.size());
  for (std::size_t i = 0; i < copies.size(); ++i) {
    scans.push_back({sums[i], flaws[i]});
  }
  return scans;
}

enum class Runner : std::uint8_t { host, grid };

inline std::string name_of(const testing::TestParamInfo<Runner>& runner) {
  return runner.param == Runner::host ? "Host" : "Grid";
}

}  // namespace weightcast::kernels
