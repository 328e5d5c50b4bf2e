// Hot updates are judged by what the model computes. Each comparison has a control that fails it.
#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "parity/job.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

/// The most error that rounding, or a quantiser, explains.
struct Bounds {
  double weight = 0;  ///< relative to the weight's norm
  double score = 0;   ///< as `distance` measures it
};

constexpr Bounds kExact{.weight = 0, .score = 1e-5};
// Three bits of mantissa are within 1/16. A step of a/7 leaves a/7/sqrt(12), where a group's
// largest magnitude a is under 3 deviations. Scores lie about midway between right and wrong.
constexpr Bounds kFp8{.weight = 1.0 / 16, .score = 0.25};
constexpr Bounds kInt4{.weight = 1.0 / 8, .score = 0.65};

struct Case {
  std::string layout;
  Bounds bounds = kExact;
};

void PrintTo(const Case& it, std::ostream* out) { *out << it.layout; }

const std::vector<Case> kCases{{"plain", kExact},
                               {"transposed", kExact},
                               {"flashinfer", kExact},
                               {"mla", kExact},
                               {"fp8-block", kFp8},
                               {"fp8-block,ue8m0", kFp8},
                               {"fp8-channel", kFp8},
                               {"fp8-tensor", kFp8},
                               {"int4", kInt4},
                               {"flashinfer,mla", kExact},
                               {"fp8-block,transposed,mla", kFp8},
                               {"fp8-channel,transposed", kFp8},
                               {"fp8-tensor,transposed,mla", kFp8},
                               {"int4,transposed,mla", kInt4}};

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.view(at::kInt).equal(b.view(at::kInt));
}

/// The mean, since a rounding error may tip the router's choice for a token or two.
double distance(const at::Tensor& a, const at::Tensor& b) {
  return (a - b).abs().mean().item<double>();
}

/// A faulty layout: the real one, but with another post-process.
class Faulty final : public Layout {
 public:
  using PostProcess = std::function<void(const Layout& real, const Parameter&, const Tensors&)>;

  Faulty(std::shared_ptr<const Layout> real, PostProcess post_process)
      : real_(std::move(real)), post_process_(std::move(post_process)) {}

  bool in_place() const override { return real_->in_place(); }
  bool invertible() const override { return real_->invertible(); }
  std::vector<TensorSpec> runtime_specs(const std::vector<LocalTensor>& canonical) const override {
    return real_->runtime_specs(canonical);
  }
  Tensors restore(const Parameter& parameter, Overwrite overwrite) const override {
    return real_->restore(parameter, overwrite);
  }
  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    post_process_(*real_, parameter, canonical);
  }

 private:
  std::shared_ptr<const Layout> real_;
  PostProcess post_process_;
};

LayoutRule faulty_rule(const std::string& layout, const Faulty::PostProcess& post_process) {
  return [rule = layout_rule(layout), post_process](const std::vector<LocalTensor>& canonical) {
    return std::make_shared<Faulty>(rule(canonical), post_process);
  };
}

class Parity : public testing::TestWithParam<Case> {};

TEST_P(Parity, AnUpdateThatChangesNothingKeepsEveryBit) {
  Job job(GetParam().layout);
  const at::Tensor before = job.hot_score();
  EXPECT_TRUE(before.isfinite().all().item<bool>());
  job.update();
  EXPECT_TRUE(same_bits(job.hot_score(), before));
}

TEST_P(Parity, EachRealUpdateMatchesAColdLoadInEveryBit) {
  Job job(GetParam().layout);
  for (int step = 1; step <= 2; ++step) {
    const at::Tensor before = job.hot_score();
    job.learn();
    job.update();
    const at::Tensor after = job.hot_score();
    EXPECT_TRUE(same_bits(after, job.cold_score())) << "step " << step;
    EXPECT_GT(distance(after, before), 1e-3) << "step " << step;
  }
}

TEST_P(Parity, TheEngineComputesWhatTheTrainerDoes) {
  const Job job(GetParam().layout);
  EXPECT_LT(distance(job.hot_score(), job.trainer_score()), GetParam().bounds.score);
}

TEST_P(Parity, KernelsReadEachWeightWithinTheQuantisersError) {
  const auto& [layout, bounds] = GetParam();
  const Job job(layout);
  const rl::Weights weights = rl::runtime_weights(job.cold_load(layout), layout, rl::Group());
  for (const Parameter& plain : job.cold_load("plain")) {
    const at::Tensor expected = plain.runtime[0].to(at::kFloat);
    EXPECT_LE((weights.read(plain.name) - expected).norm().item<double>(),
              bounds.weight * expected.norm().item<double>())
        << plain.name;
  }
}

/// For the layouts that have a post-process.
class Control : public Parity {};

TEST_P(Control, LeavingOutAnyOnePostProcessFailsTheComparison) {
  std::string skipped;
  const auto skip = [&](const Layout& real, const Parameter& parameter, const Tensors& canonical) {
    if (parameter.name != skipped) {
      real.post_process(parameter, canonical);
    }
  };
  Job job(GetParam().layout, faulty_rule(GetParam().layout, skip));
  int controls = 0;
  for (const Parameter& parameter : job.cold_load(GetParam().layout)) {
    if (parameter.layout == plain_layout()) {
      continue;
    }
    ++controls;
    job.learn();
    const at::Tensor cold = job.cold_score();
    skipped = parameter.name;
    job.update();
    EXPECT_FALSE(same_bits(job.hot_score(), cold)) << skipped;
    skipped.clear();
    job.update();
    EXPECT_TRUE(same_bits(job.hot_score(), cold)) << parameter.name;
  }
  EXPECT_GT(controls, 0);
}

TEST_P(Control, WeightsOrScalesInTheWrongOrderBreakTheBound) {
  const Job job(GetParam().layout);
  const at::Tensor expected = job.trainer_score();
  const Parameters parameters = job.cold_load(GetParam().layout);
  const auto distance_if_reversed = [&](const Tensors& tensors) {
    const auto reverse = [&] {
      for (const at::Tensor& tensor : tensors) {
        const at::Tensor elements = tensor.view({-1, 1}).view(at::kByte);
        elements.copy_(elements.flip(0));
      }
    };
    reverse();
    const double found = distance(job.score(parameters), expected);
    reverse();
    return found;
  };

  Tensors scales;
  for (const Parameter& parameter : parameters) {
    const auto specs = parameter.layout->runtime_specs(parameter.canonical);
    const bool absorbed = specs.back().name.ends_with("W_UV");
    for (std::size_t i = absorbed ? 1 : 0; i < specs.size(); ++i) {
      const std::string& name = specs[i].name;
      if (name.find("_scale") != std::string::npos) {
        scales.push_back(parameter.runtime[i]);
      } else if (parameter.layout != plain_layout() && !name.ends_with("_shape")) {
        EXPECT_GT(distance_if_reversed({parameter.runtime[i]}), GetParam().bounds.score) << name;
      }
    }
  }
  if (!scales.empty()) {
    EXPECT_GT(distance_if_reversed(scales), GetParam().bounds.score);
  }
}

/// For the layouts whose experts have as many bytes as their canonical form.
class RawWrite : public Parity {};

TEST_P(RawWrite, CanonicalBytesInRuntimeStorageFailBothComparisons) {
  bool hot = false;
  const auto write = [&](const Layout& real, const Parameter& parameter, const Tensors& canonical) {
    const at::Tensor bytes = canonical[0].clone(at::MemoryFormat::Contiguous).view(-1);
    real.post_process(parameter, canonical);
    if (hot) {
      parameter.runtime[0].view(-1).copy_(bytes);
    }
  };
  Job job(GetParam().layout, faulty_rule(GetParam().layout, write));
  const at::Tensor before = job.hot_score();
  EXPECT_TRUE(same_bits(before, job.cold_score()));

  hot = true;
  job.update();
  EXPECT_FALSE(same_bits(job.hot_score(), before));
  job.learn();
  job.update();
  EXPECT_FALSE(same_bits(job.hot_score(), job.cold_score()));
  EXPECT_GT(distance(job.hot_score(), job.trainer_score()), kInt4.score);
}

std::string name_of(const testing::TestParamInfo<Case>& info) {
  std::string name = info.param.layout;
  std::ranges::replace_if(name, [](char c) { return c == ',' || c == '-'; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Layouts, Parity, testing::ValuesIn(kCases), name_of);
INSTANTIATE_TEST_SUITE_P(Layouts, Control, testing::ValuesIn(kCases.begin() + 1, kCases.end()),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Layouts, RawWrite, testing::Values(Case{"transposed"}, Case{"flashinfer"}),
                         name_of);

}  // namespace
}  // namespace weightcast::test
