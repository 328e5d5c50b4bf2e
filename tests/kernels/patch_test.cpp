#include "kernels/patch.hpp"

#include "kernels/digest.hpp"
#include "kernels/patch_runners.hpp"
#include "kernels/pieces.hpp"

namespace weightcast::kernels {
namespace {

/// The runs of one bucket.
struct Runs {
  std::vector<Piece> pieces;

  static Runs any(Dice& dice) {
    Runs runs;
    for (std::int64_t offset = 0, count = 1 + dice.below(3); std::ssize(runs.pieces) < count;) {
      if (Piece piece = dice.piece(Direction::unpack, offset); piece.held == piece.packed) {
        offset = (end_of(piece.copy()) + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
        runs.pieces.push_back(std::move(piece));
      }
    }
    return runs;
  }

  static Runs dense(Bytes bytes, DType dtype) {
    const std::int64_t count = std::ssize(bytes) / size_of(dtype);
    return {{{std::move(bytes), 0, {1}, dtype, dtype, {{count}, 0, count, 0}}}};
  }

  std::vector<Copy> copies() {
    std::vector<Copy> copies;
    std::ranges::transform(pieces, std::back_inserter(copies), &Piece::copy);
    return copies;
  }
  Bytes bucket() { return bucket_of(copies()); }

  Runs holding(Bytes bucket) const {
    Runs runs = *this;
    for (Piece& piece : runs.pieces) {
      piece.move(Direction::unpack, bucket);
    }
    return runs;
  }

  /// Some bytes move by a little, by a lot, or by either.
  Runs changed(Dice& dice) {
    Bytes next = bucket();
    const std::int64_t odds = std::int64_t{1} << dice.below(13);
    const std::int64_t large_odds = std::int64_t{1} << dice.below(8);
    for (std::int64_t at = dice.below(odds); at < std::ssize(next); at += 1 + dice.below(odds)) {
      const std::int64_t step = dice.one_in(large_odds) ? dice.below(256) : dice.below(3) - 1;
      next[at] = static_cast<std::byte>(static_cast<int>(next[at]) + step);
    }
    return holding(next);
  }

  bool operator==(const Runs& other) const {
    return std::ranges::equal(pieces, other.pieces, {}, &Piece::storage, &Piece::storage);
  }
};

template <typename Runner>
Bytes patch_between(Runs& old, Runs& next) {
  Bytes base = old.bucket();
  const std::optional<Bytes> patch = Runner::make(next.copies(), base, (3 * base.size()) + 100);
  EXPECT_TRUE(base == next.bucket());
  EXPECT_TRUE(patch);
  base = old.bucket();
  EXPECT_TRUE(patch && Runner::make(next.copies(), base, patch->size()) == patch) << "an exact fit";
  return patch.value_or(Bytes());
}

template <typename Runner>
class Patches : public testing::Test {};
using PatchRunners = testing::Types<HostPatches, GridPatches>;
TYPED_TEST_SUITE(Patches, PatchRunners);

TYPED_TEST(Patches, TurnAnyRunsIntoTheirNextVersionHoweverOftenTheyAreApplied) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    Runs runs = Runs::any(dice);
    Runs next = runs.changed(dice);
    const Bytes patch = patch_between<TypeParam>(runs, next);
    ASSERT_TRUE(patch == patch_between<HostPatches>(runs, next)) << seed;
    for (const int time : {1, 2}) {
      apply_with<TypeParam>(patch, runs.copies());
      ASSERT_TRUE(runs == next) << "seed " << seed << ", time " << time;
    }
  }
}

TYPED_TEST(Patches, CarryEveryStepOfAByte) {
  Bytes old(1 << 16);
  Bytes next(old.size());
  for (std::size_t at = 0; at < old.size(); ++at) {
    old[at] = static_cast<std::byte>(at);
    next[at] = static_cast<std::byte>(at + (at >> 8U));
  }
  Runs runs = Runs::dense(old, DType::uint8);
  Runs expected = Runs::dense(next, DType::uint8);
  apply_with<TypeParam>(patch_between<TypeParam>(runs, expected), runs.copies());
  EXPECT_TRUE(runs == expected);
}

/// Every value changes, and a share of them by the widest step.
TYPED_TEST(Patches, HaveRoomForTheLongestCodes) {
  for (const DType dtype : {DType::uint8, DType::bfloat16, DType::float32, DType::int64}) {
    for (std::size_t eighths = 0; eighths <= 8; ++eighths) {
      const auto size = static_cast<std::size_t>(std::min<std::int64_t>(size_of(dtype), 4));
      Bytes next(kPatchTileBytes + 16);
      for (std::size_t value = 0; value < next.size() / size; ++value) {
        const bool is_wide = value % 8 < eighths;
        next[(value * size) + (is_wide ? size - 1 : 0)] = is_wide ? std::byte{0x80} : std::byte{1};
      }
      Runs runs = Runs::dense(Bytes(next.size()), dtype);
      Runs expected = Runs::dense(next, dtype);
      apply_with<TypeParam>(patch_between<TypeParam>(runs, expected), runs.copies());
      ASSERT_TRUE(runs == expected) << dtype << ", " << eighths;
    }
  }
}

TYPED_TEST(Patches, AreEmptyIfNothingHasChanged) {
  Runs runs = Runs::dense(Dice(1).bytes(100'000), DType::bfloat16);
  Bytes base = runs.bucket();
  EXPECT_EQ(TypeParam::make(runs.copies(), base, 0), Bytes());
}

TYPED_TEST(Patches, AdvanceTheBaseEvenIfTheyDoNotFit) {
  Dice dice(1);
  Runs old = Runs::dense(dice.bytes(100'000), DType::bfloat16);
  for (Runs next : {old.changed(dice), Runs::dense(dice.bytes(100'000), DType::bfloat16)}) {
    const std::size_t length = patch_between<TypeParam>(old, next).size();
    for (const std::size_t room : {std::size_t{0}, length / 3, length - 1, length}) {
      Bytes base = old.bucket();
      EXPECT_EQ(TypeParam::make(next.copies(), base, room).has_value(), room == length);
      EXPECT_TRUE(base == next.bucket());
    }
  }
}

TYPED_TEST(Patches, TouchNothingOutsideTheirRunsIfTheyAreDamaged) {
  int harmed = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const Runs before = Runs::any(dice);
    Runs runs = before;
    Runs next = runs.changed(dice);
    Bytes patch = patch_between<HostPatches>(runs, next);
    patch.resize(dice.one_in(8) ? dice.below(std::ssize(patch) + 100) : patch.size());
    for (std::int64_t hits = 1 << dice.below(6); hits > 0 && !patch.empty(); --hits) {
      patch[dice.below(std::min<std::int64_t>(std::ssize(patch), 8 << dice.below(12)))] =
          dice.bytes(1)[0];
    }
    apply_with<TypeParam>(patch, runs.copies());
    ASSERT_TRUE(runs == before.holding(runs.bucket())) << seed;
    harmed += runs != before && runs != next ? 1 : 0;
  }
  EXPECT_GT(harmed, 100);
}

TEST(HostPatches, DigestTheNewVersion) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    Runs old = Runs::any(dice);
    Runs next = old.changed(dice);
    const Bytes before = old.bucket();
    Bytes base = before;
    std::vector<PatchWord> words(base.size() + 16);
    std::vector<std::uint64_t> digests(old.pieces.size());
    const auto length = PatchMaker().make(next.copies(), base.data(),
                                          std::as_writable_bytes(std::span(words)), digests);
    const std::vector<PatchRun> runs = number_tiles(old.copies());
    const Patch patch{words.data(), static_cast<std::uint32_t>(length.value_or(0)),
                      count_tiles(runs)};
    for (std::size_t i = 0; i < runs.size(); ++i) {
      ASSERT_EQ(digests[i], digest(next.pieces[i].copy())) << seed;
      ASSERT_EQ(apply_patch(patch, runs[i]), digests[i]) << seed;
    }
    std::vector<std::uint64_t> without_room(digests.size());
    base = before;
    std::ignore = PatchMaker().make(next.copies(), base.data(), {}, without_room);
    ASSERT_EQ(without_room, digests) << seed;
  }
}

/// How many times smaller than BF16 values their patch is, when one in `odds` changes.
double saving(std::int64_t odds, const auto& step) {
  Dice dice(odds);
  Runs old = Runs::dense(dice.bytes(2 << 20), DType::bfloat16);
  Runs next = old;
  Bytes& values = next.pieces[0].storage;
  for (std::size_t at = 0; at < values.size(); at += 2) {
    if (dice.one_in(odds)) {
      store(&values[at], static_cast<std::uint16_t>(load<std::uint16_t>(&values[at]) + step(dice)));
    }
  }
  return static_cast<double>(values.size()) / patch_between<HostPatches>(old, next).size();
}

TEST(HostPatches, AreSmall) {
  const auto mostly_one = [](Dice& dice) {
    const std::int64_t size = dice.below(100) < 88 ? 1 : 2 + dice.below(7);
    return dice.one_in(2) ? size : -size;
  };
  EXPECT_GT(saving(2000, mostly_one), 1400);
  EXPECT_GT(saving(1000, mostly_one), 850);
  EXPECT_GT(saving(100, mostly_one), 130);
  EXPECT_GT(saving(20, mostly_one), 33);
  EXPECT_GT(saving(100, [](Dice& dice) { return dice.below(1 << 16); }), 55);
}

}  // namespace
}  // namespace weightcast::kernels
