// Every case runs on the host's loops, and on the GPU kernel's threads emulated on the host.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "kernels/digest.hpp"
#include "kernels/pieces.hpp"

namespace weightcast::kernels {
namespace {

/// Of one element, by torch's own scalar types.
Flaws expected_flaws(const std::byte* element, DType held, DType packed, DType kept) {
  const auto value_of = [](const std::byte* bytes, DType dtype) {
    float value = 0;
    convert(reinterpret_cast<std::byte*>(&value), DType::float32, bytes, dtype);
    return value;
  };
  const float value = value_of(element, held);
  if (!std::isfinite(value)) {
    return std::isnan(value) ? kNan : kInfinite;
  }
  std::array<std::byte, 4> sent{};
  std::array<std::byte, 4> received{};
  convert(sent.data(), packed, element, held);
  convert(received.data(), kept, sent.data(), packed);
  bool is_largest = false;
  with_torch_type(held, [&](auto type) {
    is_largest = std::abs(value) == static_cast<float>(std::numeric_limits<decltype(type)>::max());
  });
  if (std::isfinite(value_of(received.data(), kept))) {
    return 0;
  }
  return is_largest ? kInfinite : kOverflow;
}

class Scans : public testing::TestWithParam<Runner> {
 protected:
  static Scan scan_of(Copy copy, DType kept) {
    copy.is_scanned = true;
    copy.kept = kept;
    if (GetParam() == Runner::host) {
      return scan(copy);
    }
    return run_kernel<ScanKernel>({&copy, 1}).front();
  }

  /// Of a row of zeros with that element in it. The row is long enough for the host's fastest loop.
  static Flaws flaws_of(std::uint64_t bits, DType held, DType packed, DType kept) {
    constexpr std::int64_t kCount = 2048;
    alignas(kRunAlignment) std::array<std::byte, kCount * sizeof bits> row{};
    std::memcpy(&row.at((bits % 7) * size_of(held)), &bits, size_of(held));
    return scan_of(make_copy(row.data(), {1}, held, packed, {{kCount}, 0, kCount, 0}), kept).flaws;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Scans, testing::Values(Runner::host, Runner::grid), name_of);

TEST_P(Scans, ValuesAtEveryLimitAreJudgedAsTorchWouldCastThem) {
  const std::vector<std::uint32_t> halves{0x477F, 0x7BFF, 0x7C00, 0x7F7F, 0x7F80, 0x7FFD};
  const std::vector<std::uint32_t> singles{0x477F'8000, 0x477F'F000, 0x7F7F'8000, 0x7F80'0000};
  for (std::size_t casts = 0; casts < 27; ++casts) {
    const DType held = kFloats.at(casts % 3);
    const DType packed = kFloats.at(casts / 3 % 3);
    const DType kept = kFloats.at(casts / 9);
    const std::uint32_t sign = held == DType::float32 ? 0x8000'0000 : 0x8000;
    for (const std::uint32_t limit : held == DType::float32 ? singles : halves) {
      for (std::uint32_t magnitude = limit - 2; magnitude <= limit + 2; ++magnitude) {
        for (const std::uint32_t bits : {magnitude, magnitude | sign}) {
          EXPECT_EQ(flaws_of(bits, held, packed, kept),
                    expected_flaws(reinterpret_cast<const std::byte*>(&bits), held, packed, kept))
              << text(std::hex, bits, " as ", held, ", ", packed, " and ", kept);
        }
      }
    }
  }
}

TEST_P(Scans, TheDtypesThatAreNeverCastHaveTheirOwnLimits) {
  const auto flaws = [](std::uint64_t bits, DType dtype) {
    return flaws_of(bits, dtype, dtype, dtype);
  };
  EXPECT_EQ(flaws(0xFE, DType::float8_e4m3fn), 0);
  EXPECT_EQ(flaws(0xFF, DType::float8_e4m3fn), kNan);
  EXPECT_EQ(flaws(0x7B, DType::float8_e5m2), 0);
  EXPECT_EQ(flaws(0xFC, DType::float8_e5m2), kInfinite);
  EXPECT_EQ(flaws(0x7D, DType::float8_e5m2), kNan);
  EXPECT_EQ(flaws(0x7FEF'FFFF'FFFF'FFFF, DType::float64), 0);
  EXPECT_EQ(flaws(0xFFF0'0000'0000'0000, DType::float64), kInfinite);
  EXPECT_EQ(flaws(0x7FF0'0000'0000'0001, DType::float64), kNan);
  EXPECT_EQ(flaws(UINT64_MAX, DType::int64), 0);
  EXPECT_EQ(flaws(0xFF, DType::uint8), 0);
}

TEST_P(Scans, LongRowsHaveTheirUsualDigestWithOrWithoutANanAmongThem) {
  for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    const std::int64_t columns = 1024 + dice.below(2000);
    Piece piece{.storage = {},
                .strides = {columns + dice.below(3), 1},
                .held = kFloats.at(dice.below(2)),
                .packed = kFloats.at(dice.below(2)),
                .run = {{4, columns}, dice.below(columns), (2 * columns) + dice.below(columns), 0}};
    piece.storage = dice.bytes(4 * piece.strides[0] * size_of(piece.held));
    for (std::byte& byte : piece.storage) {
      byte &= std::byte{0xBF};  // which clears a bit of each exponent
    }
    const bool has_nan = dice.one_in(2);
    const std::int64_t place = piece.strides[0] + dice.below(columns);
    std::fill_n(&piece.storage[place * size_of(piece.held)], has_nan ? size_of(piece.held) : 0,
                std::byte{0xFF});
    const Scan found = scan_of(piece.copy(), piece.packed);
    EXPECT_EQ(found.digest, digest(piece.copy()));
    EXPECT_EQ(found.flaws, has_nan ? kNan : 0);
  }
}

TEST_P(Scans, ANanIsFoundAnywhereInARunAndNowhereOutsideIt) {
  int runs = 0;
  for (unsigned seed = 0; seed < 900 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    Piece piece = dice.piece(Direction::unpack, 0);
    if (!is_wide_float(piece.held)) {
      continue;
    }
    ++runs;
    std::ranges::fill(piece.storage, std::byte{0xFF});
    Bytes packed(piece.run.count * size_of(piece.packed), std::byte{0x11});
    piece.move(Direction::unpack, packed);
    const Scan clean = scan_of(piece.copy(), piece.packed);
    EXPECT_EQ(clean.flaws, 0);
    EXPECT_EQ(clean.digest, digest(piece.copy()));

    const std::array places{std::int64_t{0}, piece.run.count - 1, dice.below(piece.run.count)};
    std::fill_n(&packed[places.at(seed % 3) * size_of(piece.packed)], size_of(piece.packed),
                std::byte{0xFF});
    piece.move(Direction::unpack, packed);
    EXPECT_EQ(scan_of(piece.copy(), piece.packed).flaws, kNan);
  }
  EXPECT_GT(runs, 300);
}

}  // namespace
}  // namespace weightcast::kernels
