#include "base/codec.hpp"

#include <gtest/gtest.h>

#include <random>

namespace weightcast {
namespace {

struct Sample {
  std::vector<TensorSpec> tensors;
  std::optional<Box> box;
  std::variant<double, Bytes> choice;
  bool flag = false;

  bool operator==(const Sample&) const = default;
};
auto fields(Is<Sample> auto& it) { return std::tie(it.tensors, it.box, it.choice, it.flag); }

Sample sample() {
  return {{{"a.weight", DType::float8_e4m3fn, {3, 4}}, {"", DType::int64, {}}},
          Box{{1, 2}, {3, 4}},
          Bytes{std::byte{7}},
          true};
}

TEST(Codec, ReadsWhatItWrote) { EXPECT_EQ(decode<Sample>(encode(sample())), sample()); }

TEST(Codec, RefusesEveryTruncationAndAnyExcess) {
  Bytes bytes = encode(sample());
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(std::ignore = decode<Sample>(std::span(bytes).first(size)), Failure) << size;
  }
  bytes.push_back({});
  EXPECT_THROW(std::ignore = decode<Sample>(bytes), Failure);
}

TEST(Codec, DamagedBytesAreRefusedOrMeanExactlyWhatTheySay) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    Bytes bytes = encode(sample());
    bytes[random() % bytes.size()] = static_cast<std::byte>(random());
    try {
      EXPECT_EQ(encode(decode<Sample>(bytes)), bytes);
    } catch (const Failure&) {
      // Refusing the bytes is also correct.
    }
  }
}

}  // namespace
}  // namespace weightcast
