// Every case runs on the host's loops, and on the GPU kernel's threads emulated on the host.
#include "kernels/copy.hpp"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "support/grid.hpp"
#include "weightcast/error.hpp"

namespace weightcast::kernels {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr auto kFloats = std::to_array({DType::float32, DType::bfloat16, DType::float16});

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
void convert(std::byte* to, DType target, const std::byte* from, DType source) {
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

 private:
  std::mt19937 random_;
};

enum class Runner : std::uint8_t { host, grid };

class Copies : public testing::TestWithParam<Runner> {
 protected:
  static void run(Direction direction, std::span<const Copy> copies, Bytes& bucket) {
    if (GetParam() == Runner::grid) {
      test::run_grid(CopyLaunch::over(direction, copies, copies.data(), bucket.data()));
    } else if (direction == Direction::pack) {
      pack(copies, bucket.data());
    } else {
      unpack(copies, bucket.data());
    }
  }

  /// Compares all of every storage and of the bucket, so a stray write shows too.
  static void expect_like_reference(Direction direction, std::vector<Piece> pieces, Bytes bucket) {
    std::vector<Piece> expected = pieces;
    Bytes expected_bucket = bucket;
    std::vector<Copy> copies;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      expected[i].move(direction, expected_bucket);
      copies.push_back(pieces[i].copy());
    }
    run(direction, copies, bucket);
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

INSTANTIATE_TEST_SUITE_P(On, Copies, testing::Values(Runner::host, Runner::grid),
                         [](const auto& it) { return it.param == Runner::host ? "Host" : "Grid"; });

TEST_P(Copies, RandomTablesPackLikeTheReference) { try_random_tables(Direction::pack); }
TEST_P(Copies, RandomTablesUnpackLikeTheReference) { try_random_tables(Direction::unpack); }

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
