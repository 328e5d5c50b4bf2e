// What holds of every layout, on seeded weights.
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "base/text.hpp"
#include "layout/harness.hpp"

namespace weightcast::test {
namespace {

constexpr std::array kQuantisers{
    "fp8-block", "fp8-block,ue8m0", "fp8-channel",    "fp8-tensor", "int8",
    "int4",      "mxfp8",           "mxfp8,modelopt", "mxfp4",      "nvfp4"};
constexpr std::array kFloats{at::kBFloat16, at::kHalf, at::kFloat};

class Dice {
 public:
  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(engine_() % (most - least + 1));
  }

  at::Tensor bits(const Shape& shape, at::ScalarType type) {
    std::vector<std::uint8_t> bytes(shape.elements() * c10::elementSize(type));
    std::ranges::generate(bytes, [&] { return engine_(); });
    return tensor_of(std::move(bytes)).view(type).view(shape);
  }

  /// Finite weights, in runs of one magnitude: from subnormal to nearly the largest, and zero. Half
  /// of the runs are small multiples of a power of two, which makes ties.
  at::Tensor weights(const Shape& shape, at::ScalarType type) {
    const std::int64_t range = type == at::kHalf ? 15 : 127;
    const std::int64_t top = between(0, 3) == 0 ? between(-range - 8, range) : 0;
    std::vector<float> values;
    while (std::ssize(values) < shape.elements()) {
      const auto exponent = static_cast<int>(top - between(0, 20));
      const std::int64_t steps = between(0, 1) == 0 ? 14 : 1'000'000;
      const float unit = between(0, 9) == 0 ? 0.0F : 1.75F / static_cast<float>(steps);
      for (std::int64_t run = between(1, 300); run > 0; --run) {
        values.push_back(std::ldexp(static_cast<float>(between(-steps, steps)) * unit, exponent));
      }
    }
    values.resize(shape.elements());
    return tensor_of(std::move(values)).to(type).view(shape);
  }

 private:
  std::mt19937_64 engine_{20};
};

/// The values of `tensor` in other memory: between gaps, or off every alignment.
at::Tensor displaced(const at::Tensor& tensor, bool gaps) {
  const at::Tensor memory = at::zeros({(2 * tensor.numel()) + 1}, tensor.options());
  const at::Tensor view = gaps ? memory.slice(0, 1, {}, 2) : memory.narrow(0, 1, tensor.numel());
  return view.view(tensor.sizes()).copy_(tensor);
}

void expect_same(const Tensors& found, const Tensors& expected, const std::string& where) {
  ASSERT_EQ(found.size(), expected.size()) << where;
  for (std::size_t i = 0; i < found.size(); ++i) {
    EXPECT_TRUE(same_bytes(found[i], expected[i])) << where << ", tensor " << i;
  }
}

/// The runtime bytes are those of the ATen form, wherever the tensors lie. If the layout inverts,
/// it gives the weight back and leaves them alone.
void expect_agreement(const std::string& names, const at::Tensor& weight, Role role,
                      LatentHead head = {}) {
  const std::string what = text(names, " of ", weight.dtype(), weight.sizes());
  const Parameter reference = [&] {
    const layouts::AtenOnly aten_only;
    return loaded(names, weight, role, head);
  }();
  expect_same(loaded(names, weight, role, head).runtime, reference.runtime, what);

  for (const bool gaps : {false, true}) {
    const std::string where = what + (gaps ? " with gaps" : " unaligned");
    Parameter parameter = poisoned(names, reference.canonical);
    for (at::Tensor& tensor : parameter.runtime) {
      tensor = displaced(tensor, gaps);
    }
    if (parameter.layout->in_place()) {
      update(parameter, {weight});
    } else {
      parameter.layout->post_process(parameter, {displaced(weight, gaps)});
    }
    if (parameter.layout->invertible()) {
      expect_same(parameter.layout->restore(parameter, Overwrite::part), {weight}, where);
    }
    expect_same(parameter.runtime, reference.runtime, where);
  }
}

TEST(Property, QuantisersAgreeOnRaggedShapes) {
  Dice dice;
  for (int round = 0; round < 18; ++round) {
    for (const std::string names : kQuantisers) {
      const std::int64_t columns = names.starts_with("fp8") || names == "int8"
                                       ? dice.between(1, 300)
                                       : 32 * dice.between(1, 9);
      const Shape shape{dice.between(1, 3), round == 0 ? 1 : dice.between(1, 300), columns};
      const at::Tensor weight = dice.weights(shape, kFloats[round % 3]);
      expect_agreement(names, weight[0], Role::projection);
      expect_agreement(names + ",transposed", weight, Role::experts_down);
    }
  }
}

TEST(Property, QuantisersAgreeOnEveryFinite16BitValue) {
  const at::Tensor bits = at::arange(0x10000, at::kInt);
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    // In order, neighbours are close. A stride of 7 or 37 spreads them over more of a scale's
    // range.
    for (const int stride : {1, 7, 37, 40503}) {
      const at::Tensor all = bits.to(at::kLong).mul(stride).bitwise_and(0xFFFF).to(at::kShort);
      const at::Tensor finite = all.view(type).masked_fill(~all.view(type).isfinite(), 0);
      for (const char* names : kQuantisers) {
        expect_agreement(names, finite.view({-1, 32}), Role::projection);
        expect_agreement(names, finite.view({1, -1}), Role::projection);
      }
    }
  }
}

TEST(Property, TransposedAfterAQuantiserOnlyMovesItsBytes) {
  const at::Tensor weight = Dice().weights({3, 200, 288}, at::kBFloat16);
  for (const std::string names : kQuantisers) {
    Tensors expected = loaded(names, weight, Role::experts_down).runtime;
    for (at::Tensor& tensor : expected) {
      tensor = tensor.dim() == 3 ? tensor.transpose(1, 2) : tensor;
    }
    expect_same(loaded("transposed," + names, weight, Role::experts_down).runtime, expected, names);
  }
}

TEST(Property, TransposedKeepsEveryBitOfAnyDtype) {
  Dice dice;
  for (int round = 0; round < 8; ++round) {
    for (const at::ScalarType type : {at::kChar, at::kBFloat16, at::kFloat, at::kDouble}) {
      const std::int64_t rows = round == 0 ? 256 : dice.between(1, 300);
      const at::Tensor weight = dice.bits({2, rows, round < 2 ? rows : dice.between(1, 300)}, type);
      expect_agreement("transposed", weight, Role::experts_gate_up);
      expect_same(loaded("transposed", weight, Role::experts_down).runtime,
                  {weight.transpose(1, 2)}, "transposed");
    }
  }
}

TEST(Property, FlashInferKeepsEveryBitWhateverItPads) {
  Dice dice;
  for (const std::int64_t inner : {1, 15, 64, 100, 128, 129, 256, 450}) {
    const std::int64_t hidden = 64 * dice.between(1, 7);
    expect_agreement("flashinfer", dice.bits({2, 2 * inner, hidden}, at::kBFloat16),
                     Role::experts_gate_up);
    expect_agreement("flashinfer", dice.bits({2, hidden, inner}, at::kBFloat16),
                     Role::experts_down);
  }
}

TEST(Property, MlaAgreesForAnyHeads) {
  Dice dice;
  for (int round = 0; round < 9; ++round) {
    const LatentHead head{dice.between(1, 140), dice.between(1, 140)};
    const Shape shape{dice.between(1, 4) * (head.key_rows + head.value_rows), dice.between(1, 200)};
    expect_agreement("mla", dice.bits(shape, kFloats[round % 3]), Role::latent_up, head);
  }
}

TEST(Property, BytesDependOnNeitherSlabsNorThreads) {
  const at::Tensor weight = Dice().weights({2, 1180, 1024}, at::kBFloat16);
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  for (const char* names : {"transposed", "flashinfer", "fp8-block", "fp8-channel,transposed",
                            "fp8-tensor", "int4,transposed"}) {
    expect_agreement(names, weight, Role::experts_gate_up);
  }
  at::set_num_threads(threads);
}

TEST(Property, AnUpdateToBAndBackToAEqualsAColdLoad) {
  Dice dice;
  const at::Tensor a = dice.weights({4, 128, 128}, at::kBFloat16);
  const at::Tensor b = dice.weights({4, 128, 128}, at::kBFloat16);
  for (const char* names : {"transposed", "flashinfer", "fp8-block,transposed", "int4"}) {
    const Parameter parameter = loaded(names, a, Role::experts_gate_up);
    for (const at::Tensor& version : {b, a, a}) {
      update(parameter, {version});
      expect_same(parameter.runtime, loaded(names, version, Role::experts_gate_up).runtime, names);
    }
  }
}

// Without this, the tests above might compare the ATen form with itself.
TEST(HostPath, IsTakenWhereTheCpuHasItUnlessRuledOut) {
  namespace host = layouts::host;
  const at::Tensor weight = at::zeros({2, 128, 128}, at::kBFloat16);
  const auto taken = [&](bool transposed) {
    const auto target = [&](std::int64_t columns, at::ScalarType type) {
      return transposed ? at::zeros({2, columns, 128}, type).transpose(1, 2)
                        : at::zeros({2, 128, columns}, type);
    };
    const at::Tensor scales = at::zeros({2, 1, 1}, at::kFloat);
    return std::vector{
        host::copy_transposed(target(128, at::kBFloat16),
                              transposed ? weight : weight.transpose(1, 2)),
        host::move_blocks(layouts::Toward::runtime, false, weight,
                          at::zeros({2, 2, 128, 64}, at::kBFloat16)),
        host::find_largest(weight, {128, 128}, scales),
        host::to_fp8(weight, scales.add(1), {128, 128}, layouts::Scaling::reciprocal,
                     target(128, at::kFloat8_e4m3fn)),
        host::to_int4(weight, target(16, at::kInt), target(4, at::kBFloat16)).has_value()};
  };
  for (const bool transposed : {false, true}) {
    EXPECT_EQ(taken(transposed), std::vector(5, kernels::host::find_kernels() != nullptr));
    const layouts::AtenOnly aten_only;
    EXPECT_EQ(taken(transposed), std::vector(5, false));
  }
}

/// Stands in front of ATen's host allocator while it lives.
class LargestAllocation final : public c10::Allocator {
 public:
  LargestAllocation() { c10::SetCPUAllocator(this); }
  LargestAllocation(const LargestAllocation&) = delete;
  LargestAllocation& operator=(const LargestAllocation&) = delete;
  ~LargestAllocation() override { c10::SetCPUAllocator(real_); }

  c10::DataPtr allocate(std::size_t size) override {
    bytes = std::max(bytes, size);
    return real_->allocate(size);
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    real_->copy_data(to, from, size);
  }

  std::size_t bytes = 0;

 private:
  c10::Allocator* real_ = c10::GetCPUAllocator();
};

TEST(Property, NoTemporaryGrowsWithTheParameter) {
  const layouts::AtenOnly aten_only;
  const at::Tensor weight = at::zeros({16, 1000, 1024}, at::kBFloat16);
  for (const char* names : {"flashinfer", "fp8-block,transposed", "fp8-channel", "fp8-tensor",
                            "int4,transposed", "nvfp4"}) {
    const Parameter parameter =
        poisoned(names, {whole({"w", DType::bfloat16, weight.sizes()}, Role::experts_gate_up)});
    const LargestAllocation largest;
    parameter.layout->post_process(parameter, {weight});
    EXPECT_EQ(largest.bytes == 0, names == std::string_view("flashinfer")) << names;
    EXPECT_LT(largest.bytes, weight.nbytes() / 8) << names;
  }
}

}  // namespace
}  // namespace weightcast::test
