// Each layout gives the same bits on a GPU as on the host. Without a GPU, the ATen form that it
// would run is compared with the host path.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cctype>

#include "base/text.hpp"
#include "layout/harness.hpp"
#include "layout/quantiser.hpp"
#include "plan/boxes.hpp"
#include "support/gpu.hpp"
#include "support/layout_cases.hpp"
#include "support/ranks.hpp"
#include "weightcast/error.hpp"

namespace weightcast::test {
namespace {

at::Device own_device() {
  const std::optional<int> gpu = options().gpu;
  return gpu ? at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(*gpu)) : at::Device(at::kCPU);
}

/// A matrix whose rows have magnitudes of their own, over 24 powers of two. Every third row is
/// small multiples of a power of two, which makes ties, and one in eleven is zero.
at::Tensor random_weight(const TensorSpec& spec) {
  const at::Generator generator = at::detail::createCPUGenerator(spec.shape.elements());
  const at::Tensor weight = at::empty(spec.shape, at::kFloat).normal_(0, 1, generator);
  const at::Tensor rows = weight.flatten(0, -2);
  rows.slice(0, 0, {}, 3).mul_(4).round_().clamp_(-7, 7);
  rows.slice(0, 5, {}, 11).zero_();
  rows.mul_(at::empty({rows.size(0), 1}, at::kFloat).random_(-20, 4, generator).exp2_());
  return weight.to(to_scalar_type(spec.dtype));
}

void expect_same(const Tensors& found, const Tensors& expected) {
  ASSERT_EQ(found.size(), expected.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    EXPECT_EQ(found[i].device(), own_device());
    EXPECT_TRUE(same_bytes(found[i].cpu(), expected[i])) << "in tensor " << i;
  }
}

/// If a trainer can quantise the weight, it makes the same values and scales on either device.
void expect_trainers_agree(const Parameter& parameter, const at::Tensor& weight) {
  using Output = plan::Coding::Output;
  const std::optional<plan::Encoding> encoding = layouts::encoding_of(parameter);
  if (!encoding) {
    return;
  }
  SCOPED_TRACE("on a trainer");
  const at::Tensor matrix = weight.dim() == 3 ? weight[0] : weight;
  const auto quantise = [&](at::Device device, int poison) {
    Tensors outputs;
    for (const Output output : {Output::values, Output::scales}) {
      const plan::Coding coding{*encoding, output};
      const at::Tensor to =
          at::empty(plan::in_blocks(matrix.sizes(), coding.step()),
                    at::TensorOptions(device).dtype(to_scalar_type(coding.dtype())));
      to.view(at::kByte).fill_(poison);
      EXPECT_TRUE(layouts::quantise(coding, matrix.to(device), to));
      outputs.push_back(to);
    }
    return outputs;
  };
  const Tensors expected = quantise(at::kCPU, 0x55);
  const layouts::AtenOnly aten_only;
  expect_same(quantise(own_device(), 0xAA), expected);
}

/// Compares the runtime tensors, and what a layout that inverts gives back.
void expect_devices_agree(const LayoutCase& layout, const std::vector<LocalTensor>& canonical,
                          const Tensors& values) {
  SCOPED_TRACE(text(layout.names, " of ", canonical[0].spec.dtype, canonical[0].spec.shape));
  const Parameter expected = layout.allocate(canonical, at::kCPU, 0x55);
  update(expected, values);
  expect_trainers_agree(expected, values[0]);

  const layouts::AtenOnly aten_only;
  const Parameter found = layout.allocate(canonical, own_device(), 0xAA);
  update(found, values);
  if (found.layout->invertible()) {
    SCOPED_TRACE("restored");
    expect_same(found.layout->restore(found, Overwrite::part), values);
  }
  expect_same(found.runtime, expected.runtime);
}

void expect_devices_agree(const LayoutCase& layout, const Shape& stack,
                          DType dtype = DType::bfloat16) {
  const LocalTensor weight = layout.weight(stack, dtype);
  expect_devices_agree(layout, {weight}, {random_weight(weight.spec)});
}

class EachLayout : public testing::TestWithParam<std::size_t> {
 protected:
  /// FlashInfer's kernels take bfloat16 alone.
  [[nodiscard]] std::vector<DType> dtypes() const {
    if (layout_.names == std::string_view("flashinfer")) {
      return {DType::bfloat16};
    }
    return {DType::bfloat16, DType::float16, DType::float32};
  }

  LayoutCase layout_ = kLayoutCases.at(GetParam());
};

std::string name_case(const testing::TestParamInfo<std::size_t>& info) {
  std::string name = kLayoutCases.at(info.param).names;
  std::ranges::replace_if(name, [](unsigned char it) { return std::isalnum(it) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Of, EachLayout, testing::Range(std::size_t{0}, kLayoutCases.size()),
                         name_case);

TEST_P(EachLayout, AgreesOnWholeAndRaggedBlocks) {
  for (const DType dtype : dtypes()) {
    for (const Shape& stack : {Shape{2, 256, 256}, Shape{3, 202, 320}, Shape{1, 2, 64}}) {
      expect_devices_agree(layout_, stack, dtype);
    }
  }
}

// In order, neighbours are close. The other strides spread them over more of a scale's range.
TEST_P(EachLayout, AgreesOnEveryFiniteSixteenBitValue) {
  for (const DType dtype : dtypes()) {
    const at::ScalarType source = dtype == DType::float16 ? at::kHalf : at::kBFloat16;
    for (const int stride : {1, 37, 40503}) {
      const at::Tensor bits = at::arange(0x10000, at::kLong).mul(stride).bitwise_and(0xFFFF);
      const at::Tensor all = bits.to(at::kShort).view(source).to(to_scalar_type(dtype));
      const LocalTensor weight = layout_.weight({2, 256, 128}, dtype);
      expect_devices_agree(layout_, {weight},
                           {all.masked_fill(~all.isfinite(), 0).view(weight.spec.shape)});
    }
  }
}

// A GPU takes 2^24 elements at a time, and the host 2^19.
TEST_P(EachLayout, AgreesOnMatricesOfSeveralSlabs) {
  expect_devices_agree(layout_, {1, (has_gpu() ? 16'384 : 512) + 130, 1024});
  expect_devices_agree(layout_, {(has_gpu() ? 128 : 4) + 1, 256, 512});
}

TEST_P(EachLayout, KeepsTheBitsOfANonFiniteValueOrRefusesIt) {
  const LocalTensor weight = layout_.weight({2, 256, 192});
  const Parameter parameter = layout_.allocate({weight}, own_device(), 0xAA);
  // Two NaNs with payloads, and the two infinities.
  for (const int bits : {0x7F81, 0xFFC5, 0x7F80, 0xFF80}) {
    const at::Tensor values = random_weight(weight.spec);
    values.view(at::kShort).view(-1)[70'001].fill_(static_cast<std::int16_t>(bits));
    if (parameter.layout->invertible()) {
      expect_devices_agree(layout_, {weight}, {values});
    } else {
      const layouts::AtenOnly aten_only;
      const char* words =
          (bits & 0x7F) != 0 ? "w[1, 108, 113] is NaN" : "w[1, 108, 113] is infinite";
      EXPECT_THAT([&] { update(parameter, {values}); },
                  testing::ThrowsMessage<UsageError>(testing::HasSubstr(words)));
    }
  }
}

TEST(OtherWeights, FlashInferAgreesOnDownProjections) {
  for (const Shape& stack : {Shape{2, 256, 128}, Shape{3, 192, 100}}) {
    expect_devices_agree({"flashinfer", Role::experts_down}, stack);
  }
}

TEST(OtherWeights, LayoutsAgreeOnWeightsThatAreStoredInFp8) {
  for (const LayoutCase layout : {LayoutCase{"mla", Role::latent_up}, LayoutCase{"transposed"}}) {
    for (const char* quantiser : {"fp8-block", "fp8-channel"}) {
      const LocalTensor weight = layout.weight({2, 256, 320});
      const Parameter stored = LayoutCase{quantiser}.allocate({weight}, at::kCPU, 0);
      update(stored, {random_weight(weight.spec)});
      const std::vector<TensorSpec> specs = stored.layout->runtime_specs({weight});
      expect_devices_agree(
          layout, {{specs[0], {}, {}, weight.role, weight.head}, {specs[1], {}, {}, Role::scale}},
          stored.runtime);
    }
  }
}

}  // namespace
}  // namespace weightcast::test
