// Each layout against values that were worked out from its formula.
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/throws.hpp"
#include "layout/harness.hpp"
#include "weightcast/error.hpp"

namespace weightcast::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// One row: `values`, then zeros up to `columns`.
at::Tensor row(std::vector<float> values, at::ScalarType type = at::kBFloat16,
               std::size_t columns = 0) {
  values.resize(std::max(values.size(), columns));
  return tensor_of(std::move(values)).to(type).unsqueeze(0);
}

/// bfloat16 elements whose bits count up from 1.
at::Tensor numbered(const Shape& shape) {
  return at::arange(1, shape.elements() + 1, at::kInt)
      .to(at::kShort)
      .view(at::kBFloat16)
      .view(shape);
}

std::vector<int> codes_of(const Parameter& parameter) {
  const auto bytes = read<std::uint8_t>(parameter.runtime[0]);
  return {bytes.begin(), bytes.end()};
}

/// The nearest e4m3fn code by trying each, with ties to the even one.
int nearest_code(float value) {
  const auto distance = [&](int code) {
    const double decoded =
        code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    return std::abs(decoded - std::abs(value));
  };
  int best = 0;
  for (int code = 1; code <= 0x7E; ++code) {
    if (distance(code) < distance(best) || (distance(code) == distance(best) && code % 2 == 0)) {
      best = code;
    }
  }
  return best + (std::signbit(value) ? 0x80 : 0);
}

class Formula : public BothForms {};
INSTANTIATE_TEST_SUITE_P(Forms, Formula, testing::Values("fastest", "aten"),
                         [](const auto& each) { return each.param; });

TEST_P(Formula, Fp8ScalesTheLargestMagnitudeTo448) {
  for (const char* names : {"fp8-block", "fp8-channel", "fp8-tensor"}) {
    const Parameter parameter = loaded(names, row({2, 1, -0.5}));
    EXPECT_THAT(codes_of(parameter), ElementsAre(0x7E, 0x76, 0xEE)) << names;
    EXPECT_THAT(read<float>(parameter.runtime[1]), ElementsAre(1.0F / 224)) << names;
  }
}

TEST_P(Formula, Fp8RoundsEveryBfloat16InRangeToTheNearestCode) {
  std::vector<float> values;
  std::vector<int> expected;
  for (std::uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    if (const auto value = std::bit_cast<float>(bits << 16U); std::abs(value) <= 448) {
      values.push_back(value);
      expected.push_back(nearest_code(value));
    }
  }
  const Parameter parameter = loaded("fp8-channel", row(values));
  ASSERT_THAT(read<float>(parameter.runtime[1]), ElementsAre(1));
  EXPECT_TRUE(codes_of(parameter) == expected);
}

TEST_P(Formula, Fp8BlockMultipliesWhereFp8ChannelDivides) {
  // The quotient is 336, a tie between 320 and 352. The product is 336.00003.
  EXPECT_THAT(codes_of(loaded("fp8-channel", row({13, 9.75}))), ElementsAre(0x7E, 0x7A));
  EXPECT_THAT(codes_of(loaded("fp8-block", row({13, 9.75}))), ElementsAre(0x7E, 0x7B));
}

TEST_P(Formula, Fp8TensorRoundsThroughBfloat16) {
  // 17.03125 is nearer to 18 than to 16, but as a bfloat16 it is 17, and the tie goes to 16.
  const at::Tensor weight = row({448, 17.03125}, at::kFloat);
  EXPECT_THAT(codes_of(loaded("fp8-channel", weight)), ElementsAre(0x7E, 0x59));
  EXPECT_THAT(codes_of(loaded("fp8-tensor", weight)), ElementsAre(0x7E, 0x58));
}

TEST_P(Formula, Ue8m0RoundsScalesUpToAPowerOfTwo) {
  const Parameter exact = loaded("fp8-block,ue8m0", row({448, 1}));
  EXPECT_THAT(read<float>(exact.runtime[1]), ElementsAre(1));
  EXPECT_THAT(codes_of(exact), ElementsAre(0x7E, 0x38));

  const Parameter above = loaded("fp8-block,ue8m0", row({450, 1}));
  EXPECT_THAT(read<float>(above.runtime[1]), ElementsAre(2));
  EXPECT_THAT(codes_of(above), ElementsAre(0x76, 0x30));
}

TEST_P(Formula, ZerosGetAScaleAboveZeroAndKeepTheirSigns) {
  const auto scale = [](const char* names, at::ScalarType type) {
    const Parameter parameter = loaded(names, row({0.0F, -0.0F}, type));
    EXPECT_THAT(codes_of(parameter), ElementsAre(0x00, 0x80)) << names;
    return parameter.runtime[1].item<float>();
  };
  EXPECT_EQ(scale("fp8-block", at::kBFloat16), 1e-10F / 448);
  EXPECT_EQ(scale("fp8-block,ue8m0", at::kBFloat16), 0x1p-22F);
  for (const char* names : {"fp8-channel", "fp8-tensor"}) {
    EXPECT_EQ(scale(names, at::kFloat), 1e-12F / 448);
    EXPECT_EQ(scale(names, at::kBFloat16), 0x1.1Ap-40F / 448);
    EXPECT_EQ(scale(names, at::kHalf), 0x1p-24F / 448);
  }
  const Parameter int4 = loaded("int4", row({0.0F, -0.0F}, at::kFloat, 32));
  EXPECT_THAT(read<std::uint32_t>(int4.runtime[0]), Each(0x8888'8888));
  EXPECT_THAT(read<float>(int4.runtime[1]), ElementsAre(1e-5F));
}

TEST_P(Formula, EachFp8ScaleCoversItsOwnRegion) {
  const at::Tensor weight = at::zeros({2, 129, 130}, at::kBFloat16);
  weight[0][127][127] = 448;
  weight[0][0][128] = -896;
  weight[0][128][0] = 224;
  weight[0][128][129] = 112;
  weight[1].fill_(56);
  const auto scales = [&](const char* names) {
    return loaded(names, weight, Role::experts_down).runtime[1];
  };
  EXPECT_THAT(read<float>(scales("fp8-block")[0]), ElementsAre(1, 2, 0.5, 0.25));
  EXPECT_THAT(read<float>(scales("fp8-block,transposed")[0]), ElementsAre(1, 0.5, 2, 0.25));
  EXPECT_THAT(read<float>(scales("fp8-channel")[0].slice(0, 127)), ElementsAre(1, 0.5));
  EXPECT_THAT(read<float>(scales("fp8-block")[1]), Each(0.125));
  EXPECT_THAT(read<float>(scales("fp8-tensor")), ElementsAre(2, 0.125));
}

TEST_P(Formula, Int4PutsTheFirstColumnInTheLowestNibble) {
  const Parameter parameter = loaded("int4", row({-7, -1, 0, 1, 2, 3, 4, 7}, at::kBFloat16, 32));
  EXPECT_THAT(read<std::uint32_t>(parameter.runtime[0]),
              ElementsAre(0xFCBA'9871, 0x8888'8888, 0x8888'8888, 0x8888'8888));
  EXPECT_TRUE(same_bytes(parameter.runtime[1], row({1})));
  EXPECT_THAT(read<std::int32_t>(parameter.runtime[2]), ElementsAre(1, 32));
}

TEST_P(Formula, Int4RoundsTiesToEven) {
  const at::Tensor weight = row({7, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 6.5}, at::kHalf, 32);
  EXPECT_EQ(read<std::uint32_t>(loaded("int4", weight).runtime[0]).front(), 0xE668'AA8F);
}

TEST_P(Formula, Int4DividesByTheScaleBeforeItIsRoundedForStorage) {
  // The second element is 5.496 steps of 1/7, but 5.507 of the scale that is stored.
  const Parameter parameter = loaded("int4", row({1, 0.78515625}, at::kBFloat16, 32));
  EXPECT_EQ(read<std::uint32_t>(parameter.runtime[0]).front(), 0x8888'88DF);
  EXPECT_TRUE(same_bytes(parameter.runtime[1], row({0.142578125})));
}

TEST_P(Formula, Int4RecordsEachExpertsCanonicalShapeEvenWhenTransposed) {
  const Parameter parameter =
      loaded("int4,transposed", at::zeros({2, 3, 64}, at::kHalf), Role::experts_down);
  EXPECT_THAT(read<std::int32_t>(parameter.runtime[2]), ElementsAre(3, 64, 3, 64));
}

TEST_P(Formula, ANonFiniteElementIsNamedAsTheCheckpointHasIt) {
  // Two experts, of which this rank holds rows 128 to 256 of the gate and of the up projection.
  LocalTensor w13{{"w13", DType::bfloat16, {2, 256, 96}}, {}, {}, Role::experts_gate_up};
  for (std::int64_t part = 0; part < 4; ++part) {
    const std::string name = std::to_string(part / 2) + (part % 2 == 0 ? ".gate" : ".up");
    w13.parts.push_back(
        {{name, DType::bfloat16, {256, 96}}, {{128, 0}, {128, 96}}, {part / 2, part % 2 * 128, 0}});
  }
  for (const char* names : {"fp8-block", "fp8-block,ue8m0", "fp8-channel", "fp8-tensor", "int4",
                            "int4,transposed", "fp8-block,transposed"}) {
    for (const float bad : {kNan, -kNan, kInfinity, -kInfinity}) {
      const at::Tensor weight = at::zeros(w13.spec.shape, at::kBFloat16);
      weight[1][131][70] = bad;
      weight[1][255][95] = 1;
      EXPECT_THAT([&] { update(poisoned(names, {w13}), {weight}); },
                  throws<UsageError>("1.up[131, 70] is ", std::isnan(bad) ? "NaN" : "infinite"))
          << names;
    }
  }
}

TEST_P(Formula, ANonFiniteElementIsFoundInALaterSlabAndAtARaggedEdge) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf, at::kFloat}) {
    const at::Tensor weight = at::zeros({1100, 1001}, type);
    weight[1099][1000] = kNan;
    EXPECT_THAT([&] { loaded("fp8-block", weight); }, throws<UsageError>("w[1099, 1000] is NaN"));
    weight[1][991] = kNan;
    EXPECT_THAT([&] { loaded("int4", weight.slice(1, 0, 992)); }, throws<UsageError>("w[1, 991]"));
  }
}

TEST_P(Formula, TransposedExchangesTheLastTwoDimensions) {
  const Parameter parameter = loaded("transposed", numbered({2, 2, 3}), Role::experts_down);
  EXPECT_THAT(read<std::int16_t>(parameter.runtime[0]),
              ElementsAre(1, 4, 2, 5, 3, 6, 7, 10, 8, 11, 9, 12));
}

TEST_P(Formula, FlashInferInterleavesAndShufflesTheRowsOfW13) {
  const at::Tensor w13 = numbered({1, 256, 128});
  const at::Tensor runtime = loaded("flashinfer", w13, Role::experts_gate_up).runtime[0];
  const std::vector sources{128, 130, 132, 134, 136, 138, 140, 142, 0,   2,   4,   6,
                            8,   10,  12,  14,  129, 131, 133, 135, 137, 139, 141, 143,
                            1,   3,   5,   7,   9,   11,  13,  15,  144, 146};
  for (std::int64_t at = 0; at < std::ssize(sources); ++at) {
    EXPECT_TRUE(same_bytes(runtime[0].select(1, at), w13[0][sources[at]].view({2, 64}))) << at;
  }
}

TEST_P(Formula, FlashInferShufflesTheRowsOfW2AndPadsItsColumns) {
  const at::Tensor w2 = numbered({1, 64, 70});
  const at::Tensor runtime = loaded("flashinfer", w2, Role::experts_down).runtime[0];
  for (const auto& [at, source] : {std::pair(0, 0), {1, 4}, {7, 28}, {8, 1}, {31, 31}, {41, 37}}) {
    std::vector<std::int16_t> expected(128);
    std::iota(expected.begin(), expected.begin() + 70, (source * 70) + 1);
    EXPECT_EQ(read<std::int16_t>(runtime[0].select(1, at)), expected) << at;
  }
}

TEST_P(Formula, FlashInferPadsEachHalfOfW13) {
  const at::Tensor w13 = numbered({1, 4, 64});
  const at::Tensor expected = at::zeros({1, 1, 256, 64}, at::kBFloat16);
  for (const auto& [at, source] : {std::pair(0, 2), {8, 0}, {16, 3}, {24, 1}}) {
    expected[0][0][at] = w13[0][source];
  }
  EXPECT_TRUE(same_bytes(loaded("flashinfer", w13, Role::experts_gate_up).runtime[0], expected));
}

TEST_P(Formula, MlaSplitsEachHeadIntoKeysAndTransposedValues) {
  const at::Tensor weight = numbered({6, 2});
  const Parameter parameter = loaded("mla", weight, Role::latent_up, {1, 2});
  EXPECT_TRUE(same_bytes(parameter.runtime[0], weight));
  EXPECT_THAT(read<std::int16_t>(parameter.runtime[1]), ElementsAre(1, 2, 7, 8));
  EXPECT_THAT(read<std::int16_t>(parameter.runtime[2]), ElementsAre(3, 5, 4, 6, 9, 11, 10, 12));
}

TEST_P(Formula, MlaDequantisesAStoredWeightWhoseHeadsStraddleItsBlocks) {
  // Large enough for several slabs.
  const Shape shape{96 * 12, 1000};
  const at::Tensor codes =
      at::arange(shape.elements(), at::kInt).remainder(127).to(at::kByte).view(at::kFloat8_e4m3fn);
  for (const bool blocks : {true, false}) {
    const Shape grid = blocks ? Shape{9, 8} : Shape{shape[0], 1};
    const at::Tensor scales = at::arange(1, grid.elements() + 1, at::kFloat).div(7).view(grid);
    const Parameter parameter = poisoned(
        "mla", {whole({"w", DType::float8_e4m3fn, shape}, Role::latent_up, {64, 32}),
                whole({blocks ? "w_scale_inv" : "w_scale", DType::float32, grid}, Role::scale)});
    update(parameter, {codes.view(shape), scales});

    const at::Tensor each =
        blocks ? scales.repeat_interleave(128, 0).repeat_interleave(128, 1).slice(1, 0, 1000)
               : scales;
    const at::Tensor heads =
        codes.view(shape).to(at::kFloat).mul(each).to(at::kBFloat16).view({12, 96, 1000});
    EXPECT_TRUE(same_bytes(parameter.runtime[0], codes.view(shape)));
    EXPECT_TRUE(same_bytes(parameter.runtime[1], scales));
    EXPECT_TRUE(same_bytes(parameter.runtime[2], heads.slice(1, 0, 64)));
    EXPECT_TRUE(same_bytes(parameter.runtime[3], heads.slice(1, 64).transpose(1, 2)));
  }
}

TEST_P(Formula, TransposedExchangesAStoredWeightAndItsScales) {
  const at::Tensor codes = numbered({2, 130, 150}).view(at::kFloat8_e4m3fn);
  const at::Tensor scales = at::arange(12, at::kFloat).view({2, 2, 3});
  const Parameter parameter =
      poisoned("transposed", {whole({"w", DType::float8_e4m3fn, {2, 130, 300}}, Role::experts_down),
                              whole({"w_scale_inv", DType::float32, {2, 2, 3}}, Role::scale)});
  update(parameter, {codes, scales});
  EXPECT_TRUE(same_bytes(parameter.runtime[0], codes.transpose(1, 2)));
  EXPECT_TRUE(same_bytes(parameter.runtime[1], scales.transpose(1, 2)));
}

}  // namespace
}  // namespace weightcast::test
