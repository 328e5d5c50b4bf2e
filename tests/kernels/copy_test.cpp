// Every case runs on the host's loops, and on the GPU kernel's threads emulated on the host.
#include "kernels/copy.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "kernels/digest.hpp"
#include "kernels/pieces.hpp"
#include "weightcast/error.hpp"

namespace weightcast::kernels {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Copies : public testing::TestWithParam<Runner> {
 protected:
  /// Returns the digests that were taken on the way.
  static std::vector<std::uint64_t> run(Direction direction, std::span<const Copy> copies,
                                        Bytes& bucket, std::int64_t max_bytes = kMaxRunBytes) {
    std::vector<std::uint64_t> digests(copies.size());
    if (GetParam() == Runner::grid) {
      const auto kernel =
          direction == Direction::pack ? run_kernel<PackKernel> : run_kernel<UnpackKernel>;
      std::ranges::transform(kernel(copies, bucket.data(), max_bytes), digests.begin(),
                             &Scan::digest);
    } else if (direction == Direction::pack) {
      pack(copies, bucket.data(), digests);
    } else {
      unpack(copies, bucket.data(), digests);
    }
    return digests;
  }

  /// Compares all of every storage and of the bucket, so a stray write shows too.
  static void expect_like_reference(Direction direction, std::vector<Piece> pieces, Bytes bucket,
                                    std::int64_t max_bytes = kMaxRunBytes) {
    std::vector<Piece> expected = pieces;
    Bytes expected_bucket = bucket;
    std::vector<Copy> copies;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      expected[i].move(direction, expected_bucket);
      copies.push_back(pieces[i].copy());
    }
    const std::vector<std::uint64_t> digests = run(direction, copies, bucket, max_bytes);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      EXPECT_EQ(digests[i], digest(as_packed(copies[i], expected_bucket.data()))) << "copy " << i;
    }
    EXPECT_TRUE(bucket == expected_bucket);
    EXPECT_TRUE(std::ranges::equal(pieces, expected, {}, &Piece::storage, &Piece::storage));
  }

  static void try_random_tables(Direction direction) {
    for (unsigned seed = 0; seed < 400 && !HasFailure(); ++seed) {
      SCOPED_TRACE(text("seed ", seed));
      Dice dice(seed);
      std::vector<Piece> pieces;
      std::int64_t end = 0;
      for (std::int64_t left = 1 + dice.below(6); left > 0; --left) {
        const std::int64_t gap = dice.one_in(4) ? dice.below(1500) : 0;
        pieces.push_back(dice.piece(direction, ((end + 15) / 16 + gap) * 16));
        end = end_of(pieces.back().copy());
      }
      expect_like_reference(direction, std::move(pieces), dice.bytes(end + 32));
    }
  }

  template <typename Bits>
  static void expect_casts_like_torch(const std::vector<Bits>& values, DType source) {
    const auto bytes = std::as_bytes(std::span(values));
    const std::int64_t count = std::ssize(values);
    for (const DType target : kFloats) {
      SCOPED_TRACE(text(source, " to ", target));
      const Piece piece{{bytes.begin(), bytes.end()}, 0, {1}, source, target, {{count}, 0, count}};
      expect_like_reference(Direction::pack, {piece}, Bytes(count * size_of(target)));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, Copies, testing::Values(Runner::host, Runner::grid), name_of);

TEST_P(Copies, RandomTablesPackLikeTheReference) { try_random_tables(Direction::pack); }
TEST_P(Copies, RandomTablesUnpackLikeTheReference) { try_random_tables(Direction::unpack); }

TEST_P(Copies, RunsOfSeveralTilesMoveLikeTheReference) {
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    std::vector pieces{dice.large_piece(16 * dice.below(4))};
    pieces.push_back(dice.large_piece((end_of(pieces[0].copy()) + 15) / 16 * 16));
    const Bytes bucket = dice.bytes(end_of(pieces[1].copy()) + 32);
    // The smaller limit makes these runs take several rows of the table, as those over 1 GiB do.
    const std::int64_t max_bytes = dice.one_in(4) ? 40'000 : kMaxRunBytes;
    expect_like_reference(Direction::pack, pieces, bucket, max_bytes);
    expect_like_reference(Direction::unpack, pieces, bucket, max_bytes);
  }
}

TEST_P(Copies, ThousandsOfTinyRunsShareABucket) {
  Dice dice(1);
  std::vector<Piece> pieces;
  for (std::int64_t i = 0; i < 5000; ++i) {
    const std::int64_t count = 1 + dice.below(8);
    pieces.push_back(
        {dice.bytes(16), 0, {1}, DType::bfloat16, DType::bfloat16, {{count}, 0, count, i * 16}});
  }
  expect_like_reference(Direction::pack, pieces, dice.bytes(5000 * 16));
  expect_like_reference(Direction::unpack, pieces, dice.bytes(5000 * 16));
}

TEST_P(Copies, EverySixteenBitFloatCastsLikeTorch) {
  std::vector<std::uint16_t> values(1U << 16U);
  std::iota(values.begin(), values.end(), 0);
  expect_casts_like_torch(values, DType::bfloat16);
  expect_casts_like_torch(values, DType::float16);
}

// All high halves, with low halves on and beside the ties of both narrow formats.
TEST_P(Copies, Float32RoundsLikeTorch) {
  std::vector<std::uint32_t> values;
  for (std::uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const std::uint32_t tie : {0x0000, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000}) {
      const std::uint32_t bits = (high << 16U) | tie;
      values.insert(values.end(), {bits - 1, bits, bits + 1});
    }
  }
  expect_casts_like_torch(values, DType::float32);
}

TEST_P(Copies, IndicesAndAddressesGoBeyondThirtyTwoBits) {
  constexpr std::int64_t kWidth = (std::int64_t{1} << 32U) + 7;
  constexpr std::int64_t kStride = kWidth + 100;
  constexpr std::size_t kBytes = kStride + 4096;
  void* mapped = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(mapped, MAP_FAILED);
  auto* const tensor = static_cast<std::byte*>(mapped);

  const std::array copies{make_copy(tensor, {kStride, 1}, DType::uint8, DType::uint8,
                                    {.extent = {2, kWidth}, .first = kWidth - 20, .count = 50})};
  Bytes bucket = Dice(0).bytes(50);
  run(Direction::unpack, copies, bucket);
  EXPECT_TRUE(std::equal(bucket.begin(), bucket.begin() + 20, tensor + kWidth - 20));
  EXPECT_TRUE(std::equal(bucket.begin() + 20, bucket.end(), tensor + kStride));
  munmap(mapped, kBytes);
}

TEST(Streaming, LongRowsArriveWholeWithTheirDigestAtEveryAlignment) {
  Dice dice(2);
  for (std::int64_t shift = 0; shift < 64; ++shift) {
    const std::int64_t width = 1024 + (16 * dice.below(12)) + (shift % 3);
    const std::int64_t first = dice.one_in(2) ? 0 : dice.below(width);
    const kernels::Run run{{3, width}, first, 1 + dice.below((3 * width) - first), 16 * shift};
    const Piece piece{dice.bytes(4096), shift, {width + 3, 1}, DType::uint8, DType::uint8, run};
    for (const Direction direction : {Direction::pack, Direction::unpack}) {
      Piece actual = piece;
      Piece expected = piece;
      Bytes bucket = dice.bytes(8192);
      Bytes expected_bucket = bucket;
      const std::array copies{actual.copy()};
      ASSERT_TRUE(has_long_rows(copies[0]));
      std::array<std::uint64_t, 1> digests{};
      if (direction == Direction::pack) {
        pack(copies, bucket.data(), digests, Stores::streamed);
      } else {
        unpack(copies, bucket.data(), digests);
      }
      expected.move(direction, expected_bucket);
      EXPECT_TRUE(bucket == expected_bucket && actual.storage == expected.storage) << shift;
      EXPECT_EQ(digests[0], digest(expected.copy()));
    }
  }
}

TEST(TileTable, CommonTensorsTakeTheQuickPaths) {
  const auto head_of = [](const Shape& strides, DType held, std::int64_t misalignment = 0) {
    alignas(kRunAlignment) static std::array<std::byte, kRunAlignment> tensor;
    const TileTable table(std::array{make_copy(&tensor.at(misalignment), strides, held,
                                               DType::bfloat16, {{512, 64}, 0, 512 * 64})});
    return table.at(table.bytes().data()).runs->head;
  };
  EXPECT_TRUE(head_of({64, 1}, DType::bfloat16).is_vectorised);
  EXPECT_TRUE(head_of({128, 1}, DType::bfloat16).is_vectorised);
  EXPECT_TRUE(head_of({64, 1}, DType::float32).is_vectorised);
  EXPECT_EQ(head_of({1, 512}, DType::bfloat16).pitch, 8);
  // A GPU faults on a misaligned access, which the host may not.
  EXPECT_FALSE(head_of({64, 1}, DType::bfloat16, 8).is_vectorised);
  EXPECT_FALSE(head_of({68, 1}, DType::bfloat16).is_vectorised);
  EXPECT_FALSE(head_of({66, 1}, DType::float32).is_vectorised);
}

TEST(Divisor, IsExactBesideEveryKindOfMultiple) {
  Dice dice(0);
  constexpr std::uint32_t kLargest = (1U << 31U) - 1;
  for (int trial = 0; trial < 100'000; ++trial) {
    const auto value = static_cast<std::uint32_t>(1 + dice.below(kLargest >> dice.below(31)));
    const auto multiple = static_cast<std::uint32_t>((1 + dice.below(kLargest / value)) * value);
    const std::uint32_t last = kLargest / value * value;
    for (const std::uint32_t number : {0U, multiple - 1, multiple, last - 1, last, kLargest}) {
      ASSERT_EQ(Divisor::of(value).divide(number), number / value) << number << " / " << value;
    }
  }
}

TEST(MakeCopy, MergesTheDimensionsThatMemoryAllows) {
  const auto dims = [](const Shape& extent, const Shape& strides) {
    return make_copy(nullptr, strides, DType::int8, DType::int8, {extent, 0, 1}).dims;
  };
  EXPECT_EQ(dims({}, {}), 1);
  EXPECT_EQ(dims({2, 1, 3, 4}, {12, 99, 4, 1}), 1);
  EXPECT_EQ(dims({2, 3, 1}, {6, 2, 1}), 1);
  EXPECT_EQ(dims({2, 3, 4}, {24, 8, 1}), 2);
  EXPECT_EQ(dims({2, 3, 4}, {12, 1, 3}), 3);
}

TEST(MakeCopy, RefusesACastThatItCannotDo) {
  EXPECT_THAT([] { (void)make_copy(nullptr, {1}, DType::int32, DType::float32, {{4}, 0, 4}); },
              ThrowsMessage<UsageError>(HasSubstr("between int32 and float32")));
}

TEST(MakeCopy, RefusesARunThatIsMisalignedOrLeavesItsBox) {
  for (const kernels::Run& run : std::vector<kernels::Run>{
           {{4}, 0, 5}, {{4}, 3, 2}, {{4}, -1, 1}, {{4}, 0, 0}, {{4}, 0, 4, 8}, {{2, 2}, 0, 4}}) {
    EXPECT_THROW((void)make_copy(nullptr, {1}, DType::int8, DType::int8, run), UsageError);
  }
}

}  // namespace
}  // namespace weightcast::kernels
