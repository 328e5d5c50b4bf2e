// Every case runs on the host's loops, and on the GPU kernel's threads emulated on the host.
#include "kernels/digest.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/text.hpp"
#include "kernels/digest_keys.hpp"
#include "kernels/pieces.hpp"

namespace weightcast::kernels {
namespace {

/// The definition, a byte at a time.
std::uint64_t reference(Piece piece) {
  piece.run.offset = 0;
  Bytes packed(piece.run.count * size_of(piece.packed));
  piece.move(Direction::pack, packed);
  std::uint64_t total = 0;
  std::uint64_t at = piece.run.first * size_of(piece.packed);
  for (const std::byte byte : packed) {
    const std::uint64_t in_lane = std::to_integer<std::uint64_t>(byte) << (8 * (at % 4));
    total += (in_lane * lane_key(at / 4) * page_key(at / 4)) + mix(at + 1) - mix(at);
    ++at;
  }
  return total;
}

Copy part_of(Piece& piece, std::int64_t first, std::int64_t count) {
  piece.run.first = first;
  piece.run.count = count;
  return piece.copy();
}

class Digests : public testing::TestWithParam<Runner> {
 protected:
  static std::vector<std::uint64_t> digests(const std::vector<Copy>& copies) {
    std::vector<std::uint64_t> sums(copies.size());
    if (GetParam() == Runner::grid) {
      std::ranges::transform(run_kernel<ScanKernel>(copies), sums.begin(), &Scan::digest);
    } else {
      std::ranges::transform(copies, sums.begin(), digest);
    }
    return sums;
  }

  static std::uint64_t sum(const std::vector<Copy>& copies) {
    const std::vector<std::uint64_t> terms = digests(copies);
    return std::reduce(terms.begin(), terms.end());
  }

  static void expect_like_reference(std::vector<Piece> pieces) {
    std::vector<Copy> copies;
    std::vector<std::uint64_t> expected;
    for (Piece& piece : pieces) {
      copies.push_back(piece.copy());
      expected.push_back(reference(piece));
    }
    EXPECT_EQ(digests(copies), expected);
  }
};

INSTANTIATE_TEST_SUITE_P(On, Digests, testing::Values(Runner::host, Runner::grid), name_of);

TEST_P(Digests, RandomTablesDigestLikeTheReferenceWhateverTheirOffsets) {
  for (unsigned seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    std::vector<Piece> pieces(1 + dice.below(6));
    std::ranges::generate(pieces, [&] { return dice.piece(Direction::pack, dice.below(99) * 16); });
    expect_like_reference(std::move(pieces));
  }
}

TEST_P(Digests, RunsOfSeveralTilesDigestLikeTheReference) {
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    expect_like_reference({Dice(seed).large_piece(0)});
  }
}

TEST_P(Digests, RunsOfMegabytesShareATableWithThousandsOfTinyOnes) {
  Dice dice(1);
  const auto piece = [&](const Shape& extent, const Shape& strides, DType held) {
    const kernels::Run run{extent, 1, extent.elements() - 2};
    return Piece{dice.bytes(extent.elements() * 4), 0, strides, held, DType::bfloat16, run};
  };
  std::vector pieces{piece({700'001}, {1}, DType::bfloat16), piece({700'001}, {1}, DType::float32),
                     piece({701, 999}, {1, 701}, DType::bfloat16),
                     piece({701, 999}, {1001, 1}, DType::bfloat16)};
  for (int i = 0; i < 3000; ++i) {
    pieces.push_back(piece({3 + dice.below(12)}, {1}, DType::bfloat16));
  }
  std::swap(pieces[1], pieces[1500]);
  expect_like_reference(std::move(pieces));
}

TEST_P(Digests, PositionsGoBeyondThirtyTwoBits) {
  constexpr std::int64_t kRows = std::int64_t{1} << 40U;
  Piece piece{Dice(0).bytes(999), 0, {0, 1}, DType::uint8, DType::uint8, {{kRows + 9, 999}}};
  const Copy early = part_of(piece, 5, 3000);
  EXPECT_NE(sum({part_of(piece, (kRows * 999) + 5, 3000)}), sum({early}));
  expect_like_reference({piece});
}

TEST_P(Digests, ARunMayCrossTheEndOfADimensionBeyondThirtyTwoBits) {
  constexpr std::int64_t kRows = (std::int64_t{1} << 33U) + 5;
  const kernels::Run run{{2, kRows, 48}, (kRows - 500) * 48, 48'000};
  expect_like_reference({{Dice(0).bytes(999), 0, {160, 0, 1}, DType::uint8, DType::uint8, run}});
}

TEST_P(Digests, TheTwoSidesOfEveryCutAddUpToTheWhole) {
  Dice dice(2);
  const kernels::Run all{{7, 301}, 0, 7 * 301};
  for (Piece piece : {Piece{dice.bytes(2200), 1, {301, 1}, DType::uint8, DType::uint8, all},
                      Piece{dice.bytes(2200), 0, {303, 1}, DType::uint8, DType::uint8, all},
                      Piece{dice.bytes(8800), 0, {1, 7}, DType::float32, DType::bfloat16, all}}) {
    const std::uint64_t whole = sum({piece.copy()});
    for (std::int64_t cut = 1; cut < all.count; ++cut) {
      ASSERT_EQ(sum({part_of(piece, 0, cut), part_of(piece, cut, all.count - cut)}), whole) << cut;
    }
  }
}

TEST_P(Digests, RandomPartitionsAddUpToTheWhole) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    Piece piece = dice.piece(Direction::pack, 0);
    const std::int64_t elements = piece.run.extent.elements();
    std::vector<Copy> parts;
    for (std::int64_t next = 0; next < elements; next += parts.back().count) {
      parts.push_back(part_of(piece, next, 1 + dice.below(least(elements - next, 1 + seed * 9))));
    }
    ASSERT_EQ(sum(parts), sum({part_of(piece, 0, elements)})) << "seed " << seed;
  }
}

/// What goes wrong with weights. Each fault must differ from the original and from every other.
class Faults : public Digests {
 protected:
  using Weights = std::vector<std::uint16_t>;

  /// Rows of one page each, so that a whole column has the same lane key.
  static constexpr std::int64_t kWidth = 2 * kLanesPerPage;

  static Weights random(std::int64_t count) {
    Dice dice(3);
    Weights weights(count);
    std::ranges::generate(weights, [&] { return dice.below(1 << 16); });
    return weights;
  }

  testing::AssertionResult is_new(Weights weights) {
    const std::int64_t count = std::ssize(weights);
    const Copy copy = make_copy(reinterpret_cast<std::byte*>(weights.data()), {1}, DType::bfloat16,
                                DType::bfloat16, {{count}, 0, count});
    return testing::AssertionResult(seen_.insert(sum({copy})).second);
  }

 private:
  std::set<std::uint64_t> seen_;
};

INSTANTIATE_TEST_SUITE_P(On, Faults, testing::Values(Runner::host, Runner::grid), name_of);

TEST_P(Faults, AnyFlippedBitShows) {
  const Weights weights = random(kWidth + 3);
  ASSERT_TRUE(is_new(weights));
  for (std::size_t bit = 0; bit < weights.size() * 16; ++bit) {
    Weights flipped = weights;
    flipped[bit / 16] ^= 1U << (bit % 16);
    ASSERT_TRUE(is_new(flipped)) << bit;
  }
}

TEST_P(Faults, TwoFlippedSignsShow) {
  const Weights weights = random(3 * kWidth);
  ASSERT_TRUE(is_new(weights));
  for (const std::int64_t apart : {std::int64_t{1}, std::int64_t{2}, kWidth, 2 * kWidth}) {
    for (std::int64_t at = 0; at + apart < std::ssize(weights); ++at) {
      Weights flipped = weights;
      flipped[at] ^= 0x8000U;
      flipped[at + apart] ^= 0x8000U;
      ASSERT_TRUE(is_new(flipped)) << at << " and " << at + apart;
    }
  }
}

TEST_P(Faults, ExchangedRowsAndBlocksShow) {
  for (const std::int64_t size : {std::int64_t{2}, std::int64_t{64}, kWidth, 4 * kWidth}) {
    const Weights weights = random(16 * size);
    ASSERT_TRUE(is_new(weights));
    for (std::int64_t a = 0; a < 16; ++a) {
      for (std::int64_t b = 0; b < a; ++b) {
        Weights exchanged = weights;
        std::swap_ranges(&exchanged[b * size], &exchanged[(b + 1) * size], &exchanged[a * size]);
        ASSERT_TRUE(is_new(exchanged)) << "blocks " << a << " and " << b << " of " << size;
      }
    }
  }
}

TEST_P(Faults, ATranspositionShows) {
  for (std::int64_t side = 2; side <= kWidth; side *= 2) {
    const Weights weights = random(side * side);
    Weights transposed = weights;
    for (std::int64_t at = 0; at < side * side; ++at) {
      transposed[at] = weights[(at % side * side) + (at / side)];
    }
    EXPECT_TRUE(is_new(weights) && is_new(transposed)) << side;
  }
}

TEST_P(Faults, EveryShiftShows) {
  Weights weights = random(4 * kWidth);
  for (std::size_t shift = 0; shift < weights.size(); ++shift) {
    ASSERT_TRUE(is_new(weights)) << shift;
    std::ranges::rotate(weights, weights.begin() + 1);
  }
}

TEST_P(Faults, RunsOfEqualValuesDifferByValueLengthAndPlace) {
  for (const std::uint16_t value : {0x0000, 0x8000, 0x3F80, 0xFFFF}) {
    for (std::int64_t count = 1; count <= 2 * kWidth; ++count) {
      ASSERT_TRUE(is_new(Weights(count, value))) << count << " of " << value;
    }
  }
  for (std::int64_t start = 0; start <= 3 * kWidth; ++start) {
    Weights weights(4 * kWidth);
    std::fill_n(&weights[start], kWidth, 0x3F80);
    ASSERT_TRUE(is_new(weights)) << start;
  }
}

// The promises in digest.hpp about changes within one KiB rest on this.
TEST(LaneKeys, AreOddAndAllDifferent) {
  std::set<Lane> keys;
  for (std::int64_t lane = 0; lane < kLanesPerPage; ++lane) {
    EXPECT_EQ(lane_key(lane) % 2, 1);
    keys.insert(lane_key(lane));
  }
  EXPECT_EQ(keys.size(), kLanesPerPage);
}

}  // namespace
}  // namespace weightcast::kernels
