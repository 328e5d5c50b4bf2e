// The copy and digest kernels as this run's device executes them, against references on the host.
#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "device/await.hpp"
#include "device/device.hpp"
#include "kernels/digest.hpp"
#include "kernels/pieces.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "support/ranks.hpp"

namespace weightcast::device {
namespace {

using kernels::Copy;
using kernels::Dice;
using kernels::Direction;
using kernels::Piece;

constexpr std::array kDirections{Direction::pack, Direction::unpack};
constexpr std::array kWidths{DType::uint8, DType::bfloat16, DType::float32, DType::int64};

std::int64_t aligned(std::int64_t bytes) {
  return (bytes + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
}

std::byte* start_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

void write(std::byte* to, const Bytes& bytes) { test::copy_now(to, bytes.data(), bytes.size()); }

testing::AssertionResult holds(const std::byte* memory, const Bytes& expected) {
  Bytes found(expected.size());
  test::copy_now(found.data(), memory, found.size());
  if (found == expected) {
    return testing::AssertionSuccess();
  }
  const auto [ours, theirs] = std::ranges::mismatch(found, expected);
  return testing::AssertionFailure()
         << "byte " << ours - found.begin() << " of " << found.size() << " is "
         << std::to_integer<int>(*ours) << " and should be " << std::to_integer<int>(*theirs);
}

/// The pieces of one bucket, in order.
class Table {
 public:
  explicit Table(unsigned seed = 0) : dice(seed) {}

  /// Gives the piece its place in the bucket, `gap` words after the last.
  void add(Piece piece, std::int64_t gap = 0) {
    piece.run.offset = aligned(end_) + (gap * kRunAlignment);
    end_ = end_of(piece.copy());
    pieces.push_back(std::move(piece));
  }

  /// Adds all of a tensor of random bits, which starts `shift` elements after an aligned address.
  void add(const Shape& extent, const Shape& strides, DType held, DType packed,
           std::int64_t shift = 0) {
    std::int64_t elements = shift + 1;
    for (std::size_t dim = 0; dim < extent.size(); ++dim) {
      elements += (extent[dim] - 1) * strides[dim];
    }
    add({dice.bytes(elements * size_of(held)),
         shift * size_of(held),
         strides,
         held,
         packed,
         {extent, 0, extent.elements()}});
  }

  /// It has room after the last run, so that a write past that shows.
  [[nodiscard]] Bytes random_bucket() { return dice.bytes(end_ + (2 * kRunAlignment)); }

  /// Every piece's storage, each from an aligned offset.
  [[nodiscard]] Bytes storages() const {
    Bytes all;
    for (const Piece& piece : pieces) {
      all.insert(all.end(), piece.storage.begin(), piece.storage.end());
      all.resize(aligned(std::ssize(all)));
    }
    return all;
  }

  /// The rows for a replica of `storages()` at `start`.
  [[nodiscard]] std::vector<Copy> bind(std::byte* start) const {
    std::vector<Copy> copies;
    for (const Piece& piece : pieces) {
      copies.push_back(kernels::make_copy(start + piece.origin, piece.strides, piece.held,
                                          piece.packed, piece.run));
      start += aligned(std::ssize(piece.storage));
    }
    return copies;
  }

  Dice dice;
  std::vector<Piece> pieces;

 private:
  std::int64_t end_ = 0;
};

class Kernels : public testing::Test {
 protected:
  /// Compares the digests, and then all of the bucket and of every storage, so that a stray write
  /// shows too. A GPU does this with a bucket in its own memory and with a pinned one.
  void expect_like_reference(Direction direction, Table table) {
    SCOPED_TRACE(direction == Direction::pack ? "packing" : "unpacking");
    const Bytes storages = table.storages();
    const Bytes bucket = table.random_bucket();
    const at::Tensor tensors = test::device_bytes(std::ssize(storages));
    const std::vector<Copy> copies = table.bind(start_of(tensors));

    std::vector<std::uint64_t> expected_digests;
    Bytes expected_bucket = bucket;
    for (Piece& piece : table.pieces) {
      expected_digests.push_back(kernels::digest(piece.copy()));
      piece.move(direction, expected_bucket);
    }
    const Bytes expected_storages = table.storages();

    write(start_of(tensors), storages);
    EXPECT_EQ(digests(copies), expected_digests);
    for (const Memory memory : memories_) {
      SCOPED_TRACE(memory == Memory::gpu ? "the bucket is on the GPU"
                                         : "the bucket is on the host");
      const auto slot = device_->make_slot(bucket.size(), memory);
      write(start_of(tensors), storages);
      write(slot->data(), bucket);
      move(direction, copies, *slot);
      EXPECT_TRUE(holds(slot->data(), expected_bucket)) << "in the bucket";
      EXPECT_TRUE(holds(start_of(tensors), expected_storages)) << "in the tensors";
      if (direction == Direction::pack) {
        std::vector<Copy> packed = copies;
        std::ranges::transform(copies, packed.begin(),
                               [&](const Copy& it) { return as_packed(it, slot->data()); });
        EXPECT_EQ(digests(packed), expected_digests) << "of the bucket";
      }
    }
  }

  void expect_like_reference(const Table& table) {
    for (const Direction direction : kDirections) {
      expect_like_reference(direction, table);
    }
  }

  /// Casts the values as they are packed, and as they are unpacked.
  template <typename Bits>
  void expect_casts_like_torch(const std::vector<Bits>& values, DType source) {
    const auto view = std::as_bytes(std::span(values));
    const Bytes bytes(view.begin(), view.end());
    const kernels::Run run{{std::ssize(values)}, 0, std::ssize(values)};
    for (const DType target : kernels::kFloats) {
      SCOPED_TRACE(text(source, " to ", target));
      Bytes expected(run.count * size_of(target));
      Piece{bytes, 0, {1}, source, target, run}.move(Direction::pack, expected);

      const auto from = device_->make_slot(bytes.size(), memories_.back());
      const auto to = device_->make_slot(expected.size(), memories_.back());
      const Copy packing = kernels::make_copy(from->data(), {1}, source, target, run);
      write(from->data(), bytes);
      write(to->data(), Bytes(expected.size()));
      move(Direction::pack, {packing}, *to);
      EXPECT_TRUE(holds(to->data(), expected)) << "when packed";
      EXPECT_EQ(digests({packing}).at(0),
                kernels::digest(kernels::make_copy(expected.data(), {1}, target, target, run)));

      write(to->data(), Bytes(expected.size()));
      move(Direction::unpack, {kernels::make_copy(to->data(), {1}, target, source, run)}, *from);
      EXPECT_TRUE(holds(to->data(), expected)) << "when unpacked";
    }
  }

  static void move(Direction direction, const std::vector<Copy>& copies, Slot& slot) {
    CopyTable table;
    (test::has_gpu() ? table.gpu : table.host) = copies;
    if (direction == Direction::pack) {
      slot.pack(table);
    } else {
      slot.unpack(table, await);
    }
    ASSERT_TRUE(test::eventually([&] { return slot.idle(); }));
  }

  std::vector<std::uint64_t> digests(const std::vector<Copy>& copies) {
    std::vector<Digester::Term> terms;
    terms.reserve(copies.size());
    for (const Copy& copy : copies) {
      terms.push_back({copy, memories_.back()});
    }
    digester_->add(terms);
    return digester_->collect(await);
  }

  /// The last is that of the tensors.
  std::vector<Memory> memories_ =
      test::has_gpu() ? std::vector{Memory::host, Memory::gpu} : std::vector{Memory::host};
  std::shared_ptr<Device> device_ = open(test::options().gpu);
  std::unique_ptr<Digester> digester_ = device_->make_digester();
};

// Each of these three spans many blocks of both kernels, and ends within a word.
TEST_F(Kernels, ADenseTensorOfEachWidth) {
  for (const DType dtype : kWidths) {
    SCOPED_TRACE(dtype);
    Table table;
    table.add({(1 << 20) / size_of(dtype) + 1}, {1}, dtype, dtype);
    expect_like_reference(table);
  }
}

TEST_F(Kernels, StridedRowsOfAnyLength) {
  for (const std::int64_t columns : {1, 7, 64, 1001}) {
    SCOPED_TRACE(text(columns, " columns"));
    Table table;
    const Shape extent{(150'000 / columns) | 1, columns};
    table.add(extent, {2 * columns, 1}, DType::bfloat16, DType::bfloat16);
    table.add(extent, {columns + 3, 1}, DType::float32, DType::bfloat16);
    expect_like_reference(table);
  }
}

TEST_F(Kernels, TransposedMatricesAndStacks) {
  Table table;
  for (const DType dtype : kWidths) {
    table.add({257, 301}, {1, 257}, dtype, dtype);
  }
  table.add({3, 128, 256}, {128 * 256, 1, 128}, DType::bfloat16, DType::bfloat16);
  table.add({3, 65, 127}, {65 * 127, 1, 65}, DType::float32, DType::float16);
  expect_like_reference(table);
}

// An access that is wider than its address allows is a fault on a GPU alone.
TEST_F(Kernels, EveryAlignmentOfStartAndLength) {
  Table table;
  for (const DType dtype : kWidths) {
    const std::int64_t per_word = kRunAlignment / size_of(dtype);
    for (std::int64_t shift = 0; shift < per_word; ++shift) {
      for (std::int64_t count = 1; count <= (2 * per_word) + 1; ++count) {
        table.add({count}, {1}, dtype, dtype, shift);
        table.add({3, count}, {count + 1, 1}, dtype, dtype, shift);
      }
    }
  }
  for (const DType held : kernels::kFloats) {
    for (const DType packed : kernels::kFloats) {
      for (std::int64_t shift = 0; shift < 8; ++shift) {
        table.add({33 + shift}, {1}, held, packed, shift);
      }
    }
  }
  expect_like_reference(table);
}

// The pieces are permuted, padded, cast and cut anywhere, in up to six dimensions.
TEST_F(Kernels, RandomTables) {
  for (unsigned seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    for (const Direction direction : kDirections) {
      Table table(seed);
      for (std::int64_t left = 1 + table.dice.below(12); left > 0; --left) {
        const std::int64_t gap = table.dice.one_in(4) ? table.dice.below(1500) : 0;
        table.add(table.dice.piece(direction, 0), gap);
      }
      expect_like_reference(direction, std::move(table));
    }
  }
}

// The threads of a warp then add to many different digests, in groups of every size.
TEST_F(Kernels, ATableOfFiftyThousandShortRuns) {
  Table table;
  for (int run = 0; run < 50'000; ++run) {
    const std::int64_t longest = table.dice.one_in(16) ? 400 : 24;
    table.add({1 + table.dice.below(longest)}, {1}, DType::bfloat16, DType::bfloat16, run % 3);
  }
  expect_like_reference(table);
}

TEST_F(Kernels, OneRunUnpacksToSeveralPlaces) {
  Table table;
  table.add({100}, {1}, DType::uint8, DType::uint8);
  table.add({90, 101}, {101, 1}, DType::bfloat16, DType::bfloat16);
  Piece twin = table.pieces.back();
  twin.strides = {1, 90};
  table.pieces.push_back(twin);
  twin.held = DType::float32;
  twin.storage = table.dice.bytes(90 * 101 * 4);
  table.pieces.push_back(twin);
  table.add({100}, {1}, DType::uint8, DType::uint8);
  expect_like_reference(Direction::unpack, table);
}

// Among them are both infinities, every NaN and every subnormal.
TEST_F(Kernels, EverySixteenBitFloatCastsLikeTorch) {
  std::vector<std::uint16_t> values(1U << 16U);
  std::iota(values.begin(), values.end(), 0);
  expect_casts_like_torch(values, DType::bfloat16);
  expect_casts_like_torch(values, DType::float16);
}

// Every sign, exponent and leading fraction, on and beside the ties of both narrow formats. That
// takes in the infinities, the NaNs beside them, and the values that round to an infinity.
TEST_F(Kernels, Float32RoundsLikeTorch) {
  std::vector<std::uint32_t> values;
  for (std::uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const std::uint32_t tie : {0x0000, 0x1000, 0x3000, 0x8000, 0xF000}) {
      const std::uint32_t bits = (high << 16U) | tie;
      values.insert(values.end(), {bits - 1, bits, bits + 1});
    }
  }
  expect_casts_like_torch(values, DType::float32);
}

// The run crosses from the first row into the second. The host maps only the pages that it touches.
TEST_F(Kernels, IndicesAndAddressesGoBeyondThirtyTwoBits) {
  constexpr std::int64_t kWidth = (std::int64_t{1} << 32U) + 7;
  constexpr std::int64_t kStride = kWidth + 100;
  const at::Tensor tensor = test::device_bytes(kStride + 30);
  const Copy copy = kernels::make_copy(start_of(tensor), {kStride, 1}, DType::uint8, DType::uint8,
                                       {.extent = {2, kWidth}, .first = kWidth - 20, .count = 50});
  Bytes bucket = Dice(0).bytes(50);
  const auto slot = device_->make_slot(bucket.size(), memories_.back());
  write(slot->data(), bucket);
  move(Direction::unpack, {copy}, *slot);
  EXPECT_TRUE(holds(start_of(tensor) + kWidth - 20, Bytes(bucket.begin(), bucket.begin() + 20)));
  EXPECT_TRUE(holds(start_of(tensor) + kStride, Bytes(bucket.begin() + 20, bucket.end())));

  write(slot->data(), Bytes(bucket.size()));
  move(Direction::pack, {copy}, *slot);
  EXPECT_TRUE(holds(slot->data(), bucket));
  EXPECT_EQ(digests({copy}).at(0), kernels::digest(kernels::as_packed(copy, bucket.data())));
}

}  // namespace
}  // namespace weightcast::device
