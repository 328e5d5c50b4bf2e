// Each layout gives the same bits on a GPU as on the host. Without a GPU, the ATen form that it
// would run is compared with the host path. The test double runs the quantising kernel's whole
// grid, and the layouts that only copy.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cctype>

#include "base/text.hpp"
#include "layout/box_quantiser.hpp"
#include "layout/harness.hpp"
#include "layout/quantiser.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"
#include "plan/dice.hpp"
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

/// Whether ATen can compute on this run's device. On the test double it can only copy.
bool aten_computes() {
  return !has_gpu() || c10::Dispatcher::singleton()
                           .findSchemaOrThrow("aten::amax", "")
                           .hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

/// Runs `work` with the GPU's kernel, and in the ATen form, as far as this run's device has them.
void in_each_form(bool needs_aten, const std::function<void()>& work) {
  if (has_gpu() && !needs_aten) {
    work();
  }
  if (aten_computes()) {
    SCOPED_TRACE("in the ATen form");
    const layouts::AtenOnly aten_only;
    work();
  }
}

/// Whether a GPU makes that layout's codes with ATen's operators.
bool needs_aten(const LayoutCase& layout) {
  return std::string_view(layout.names).find('4') != std::string_view::npos;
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
  if (!encoding || !aten_computes()) {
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

  in_each_form(needs_aten(layout), [&] {
    const Parameter found = layout.allocate(canonical, own_device(), 0xAA);
    update(found, values);
    if (found.layout->invertible()) {
      SCOPED_TRACE("restored");
      expect_same(found.layout->restore(found, Overwrite::part), values);
    }
    expect_same(found.runtime, expected.runtime);
  });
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

std::vector<std::size_t> runnable_cases() {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < kLayoutCases.size(); ++index) {
    if (aten_computes() || !needs_aten(kLayoutCases.at(index))) {
      indices.push_back(index);
    }
  }
  return indices;
}

std::string name_case(const testing::TestParamInfo<std::size_t>& info) {
  std::string name = kLayoutCases.at(info.param).names;
  std::ranges::replace_if(name, [](unsigned char it) { return std::isalnum(it) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Of, EachLayout, testing::ValuesIn(runnable_cases()), name_case);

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
  const bool is_real_gpu = has_gpu() && aten_computes();
  expect_devices_agree(layout_, {1, (is_real_gpu ? 16'384 : 512) + 130, 1024});
  expect_devices_agree(layout_, {(is_real_gpu ? 128 : 4) + 1, 256, 512});
}

/// How many of ATen's operators `work` calls on this thread.
int count_operators(const std::function<void()>& work) {
  static thread_local int count = 0;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& /*call*/) -> std::unique_ptr<at::ObserverContext> {
        ++count;
        return nullptr;
      }));
  count = 0;
  work();
  at::removeCallback(handle);
  return count;
}

TEST_P(EachLayout, TakesNoMoreOperatorsForMoreExperts) {
  // On the host, where no launch is to be saved, ATen transposes one matrix at a time.
  const bool transposes =
      layout_.role == Role::latent_up || std::string_view(layout_.names).ends_with("transposed");
  std::optional<layouts::AtenOnly> aten_only;
  if (!has_gpu() && !transposes) {
    aten_only.emplace();
  }
  const auto count = [&](std::int64_t experts, std::int64_t rows) {
    const LocalTensor weight = layout_.weight({experts, rows, 64});
    const Parameter parameter = layout_.allocate({weight}, own_device(), 0xAA);
    const Tensors canonical = parameter.layout->restore(parameter, Overwrite::whole);
    canonical[0].copy_(random_weight(weight.spec));
    return count_operators([&] { parameter.layout->post_process(parameter, canonical); });
  };
  if (has_gpu() || !transposes || kernels::host::find_kernels() != nullptr) {
    for (const std::int64_t rows : {256, 202}) {
      const int few = count(2, rows);
      EXPECT_GT(few, 0);
      EXPECT_EQ(count(16, rows), few) << "with " << rows << " rows";
    }
  }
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
      const char* words =
          (bits & 0x7F) != 0 ? "w[1, 108, 113] is NaN" : "w[1, 108, 113] is infinite";
      in_each_form(needs_aten(layout_), [&] {
        EXPECT_THAT([&] { update(parameter, {values}); },
                    testing::ThrowsMessage<UsageError>(testing::HasSubstr(words)));
      });
    }
  }
}

TEST(Padding, TakesNoMoreOperatorsForMoreExperts) {
  const auto count = [](std::int64_t experts) {
    const at::Tensor expected = at::empty({experts, 4, 6}, at::kFloat).fill_(1);
    const at::Tensor found = expected.to(own_device(), at::kFloat, false, /*copy=*/true);
    std::vector<Box> padding;
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      padding.push_back({{expert, 3, 0}, {1, 1, 6}});
      if (expert != 1) {
        padding.push_back({{expert, 0, 4}, {1, 3, 2}});
      }
    }
    std::ranges::for_each(padding, [&](const Box& box) { view_of(expected, box).zero_(); });
    const int operators = count_operators([&] { zero_boxes(found, padding); });
    expect_same({found}, {expected});
    return operators;
  };
  EXPECT_EQ(count(3), count(16));
}

TEST(OtherWeights, FlashInferAgreesOnDownProjections) {
  for (const Shape& stack : {Shape{2, 256, 128}, Shape{3, 192, 100}, Shape{2, 64, 20}}) {
    expect_devices_agree({"flashinfer", Role::experts_down}, stack);
  }
}

TEST(OtherWeights, LayoutsAgreeOnWeightsThatAreStoredInFp8) {
  for (const LayoutCase layout : {LayoutCase{"mla", Role::latent_up}, LayoutCase{"transposed"}}) {
    if (layout.role == Role::latent_up && !aten_computes()) {
      continue;  // it dequantises
    }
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

/// Any recipe that the GPU's kernel takes.
plan::Recipe random_recipe(Dice& dice) {
  using Format = Quantisation::Format;
  using Convention = Quantisation::Convention;
  const auto wide = [&] {
    return dice.pick<DType>({DType::bfloat16, DType::float16, DType::float32});
  };
  Quantisation it{dice.pick<Format>(
      {Format::fp8, Format::fp8, Format::fp8, Format::fp8_ue8m0, Format::int8, Format::mxfp8})};
  it.block = dice.pick<plan::Block>({plan::kFp8Block,
                                     plan::kFp8Block,
                                     plan::kChannel,
                                     plan::kWholeMatrix,
                                     {1, 32},
                                     {64, 128},
                                     {256, 256},
                                     {3, 48}});
  it.convention = Convention::compressed_tensors;
  if (it.format == Format::mxfp8) {
    it.block = plan::kMxGroup;
    it.convention =
        dice.pick<Convention>({it.convention, Convention::modelopt, Convention::torchao});
  } else if (it.format == Format::fp8_ue8m0 || (it.format == Format::fp8 && dice.one_in(2))) {
    it.convention = Convention::slime;
  } else if (it.format == Format::int8 && it.block != plan::kWholeMatrix) {
    it.block = dice.pick<plan::Block>({plan::kChannel, {1, 32}});
  }
  if ((it.format == Format::fp8 || it.format == Format::int8) && dice.one_in(3)) {
    it.scale_dtype = wide();
  }
  return {{it, wide()}, dice.one_in(4)};
}

/// A view on this run's device, which may be transposed or unaligned, and all of its memory.
std::pair<at::Tensor, at::Tensor> random_place(Dice& dice, Shape shape, at::ScalarType type) {
  const bool is_transposed = dice.one_in(4);
  const std::int64_t margin = dice.pick<int>({0, 0, 16, 3});
  shape = plan::Recipe{{}, is_transposed}.oriented(shape);
  shape[shape.size() - 1] += margin;
  const at::Tensor memory = at::empty(shape, at::TensorOptions(own_device()).dtype(type));
  memory.view(at::kByte).fill_(0xFF);
  const at::Tensor view = memory.slice(-1, margin);
  return {is_transposed ? view.mT() : view, memory};
}

TEST(AnyRecipe, GivesTheCropsOfTheHostsCodesAndScalesAndWritesNothingElse) {
  for (int seed = 0; seed < 250; ++seed) {
    Dice dice(seed);
    const plan::Recipe recipe = random_recipe(dice);
    const auto& [quantisation, dtype] = recipe.encoding;
    const std::int64_t rows = dice.pick<int>({1, 128, 200, 260});
    const std::int64_t columns =
        recipe.encoding.may_be_ragged() ? dice.pick<int>({5, 128, 150, 272}) : 160;
    const Shape shape =
        recipe.oriented(dice.one_in(2) ? Shape{rows, columns} : Shape{2, rows, columns});
    const auto held = dice.pick<DType>({dtype, dtype, DType::float32, DType::float16});
    SCOPED_TRACE(text("seed ", seed, ": ", quantisation, " of ", held, shape, " as ", dtype));

    const at::Tensor values = random_weight({"w", held, shape});
    const at::Tensor weight = values.to(to_scalar_type(dtype));
    const Tensors expected =
        quantise(quantisation, (recipe.transposed ? weight.mT() : weight).contiguous());
    layouts::Floats floats =
        layouts::Floats::of({{"w", dtype, shape}, {}},
                            random_place(dice, shape, values.scalar_type()).first.copy_(values));
    floats.in_place = dice.one_in(4) ? at::Tensor() : floats.in_place;

    in_each_form(false, [&] {
      std::vector<plan::Crop> crops;
      Tensors views;
      Tensors memories;
      Tensors wanted;
      const bool is_whole = dice.one_in(2);
      for (const plan::Output output : recipe.encoding.outputs()) {
        const Box all = recipe.output_of(output, Box::whole(shape));
        crops.push_back({output, is_whole ? all : dice.box_in(all.extent)});
        const at::Tensor whole = expected[crops.size() - 1].view(all.extent);
        const bool widens = whole.scalar_type() == at::kBFloat16 && dice.one_in(2);
        wanted.push_back(
            view_of(whole, crops.back().box).to(widens ? at::kFloat : whole.scalar_type()));
        const auto [view, memory] =
            random_place(dice, crops.back().box.extent, wanted.back().scalar_type());
        views.push_back(view);
        memories.push_back(memory);
      }
      layouts::GpuQuantiser::use([&](layouts::GpuQuantiser& gpu) {
        quantise_crops(recipe, floats, find_largest(recipe, {&floats, 1}, gpu), crops, views, gpu);
      });
      for (std::size_t i = 0; i < crops.size(); ++i) {
        const at::Tensor all = at::empty(memories[i].sizes(), memories[i].scalar_type());
        all.view(at::kByte).fill_(0xFF);
        all.as_strided(views[i].sizes(), views[i].strides(), views[i].storage_offset())
            .copy_(wanted[i]);
        expect_same({memories[i]}, {all});
      }
    });
  }
}

TEST(AnyRecipe, NamesTheFirstValueThatOverflowsItsDtypeInTheFloatsOwnCoordinates) {
  const plan::Recipe recipe{{{Quantisation::Format::fp8, plan::kFp8Block}, DType::float16}, true};
  const at::Tensor values = random_weight({"w", DType::float32, {2, 300, 200}});
  values[1][140][150] = 1e6;
  values[1][299][199] = -1e6;
  const layouts::Floats floats =
      layouts::Floats::of({{"w", DType::float16, values.sizes()}, {}}, values.to(own_device()));
  const plan::Crop crop{plan::Output::scales, Box::whole({2, 2, 3})};
  const at::Tensor to = allocate_tensor({"", DType::float16, crop.box.extent}, own_device());
  in_each_form(false, [&] {
    const auto work = [&](layouts::GpuQuantiser& gpu) {
      quantise_crops(recipe, floats, {}, {&crop, 1}, {to}, gpu);
    };
    EXPECT_THAT([&] { layouts::GpuQuantiser::use(work); },
                testing::ThrowsMessage<UsageError>(
                    testing::HasSubstr("w[1, 140, 150] is infinite in float16")));
  });
}

}  // namespace
}  // namespace weightcast::test
