#include "kernels/patch.hpp"

#include "kernels/pieces.hpp"

namespace weightcast::kernels {
namespace {

Piece uncast_piece(Dice& dice) {
  Piece piece = dice.piece(Direction::unpack, 0);
  while (piece.held != piece.packed) {
    piece = dice.piece(Direction::unpack, 0);
  }
  return piece;
}

Bytes packed(Piece& piece) {
  Bytes bucket(piece.run.count * size_of(piece.packed));
  piece.move(Direction::pack, bucket);
  return bucket;
}

TEST(Patch, TurnsAnyRunIntoItsNextVersion) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Piece piece = uncast_piece(dice);
    Bytes base = packed(piece);
    Bytes next = base;
    const std::int64_t odds = std::int64_t{1} << dice.below(13);
    for (std::byte& byte : next) {
      byte ^= dice.one_in(odds) ? std::byte{0x10} : std::byte{0};
    }
    Piece expected = piece;
    expected.move(Direction::unpack, next);

    Bytes patch(2 * next.size());
    const auto length = make_patch(next, base.data(), size_of(piece.packed), patch);
    ASSERT_TRUE(length);
    patch.resize(length.value_or(0));
    apply_patch(patch, piece.copy());
    ASSERT_EQ(base, next);
    ASSERT_EQ(piece.storage, expected.storage);
  }
}

TEST(Patch, CostsAGapAndAValueForEachChange) {
  Bytes base(2000);
  Bytes next = base;
  Bytes patch(100);
  EXPECT_EQ(make_patch(next, base.data(), 2, patch), 0);
  next[0] = next[1] = next[511] = std::byte{1};  // the longest gap that one byte holds
  EXPECT_EQ(make_patch(next, base.data(), 2, patch), 6);
  next[510] = std::byte{2};
  EXPECT_EQ(make_patch(next, base.data(), 2, patch), 4);
}

TEST(Patch, OneThatDoesNotFitStillAdvancesTheBase) {
  Dice dice(1);
  Bytes base = dice.bytes(1000);
  const Bytes next = dice.bytes(1000);
  Bytes patch(500);
  EXPECT_FALSE(make_patch(next, base.data(), 2, patch));
  EXPECT_EQ(base, next);
}

TEST(Patch, GarbageTouchesNothingOutsideTheRun) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    Piece piece = uncast_piece(dice);
    const Bytes before = piece.storage;
    Bytes run = packed(piece);
    apply_patch(dice.bytes(dice.below(2000)), piece.copy());
    piece.move(Direction::unpack, run);
    ASSERT_EQ(piece.storage, before) << seed;
  }
}

}  // namespace
}  // namespace weightcast::kernels
