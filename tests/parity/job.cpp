#include "parity/job.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/randint.h>

#include <utility>

#include "support/ranks.hpp"
#include "weightcast/layouts.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::test {
namespace {

constexpr int kRanksPerSide = 2;
constexpr int kFirstEngineRank = kRanksPerSide;
constexpr std::int64_t kBatch = 16;
constexpr std::int64_t kLength = 8;

bool trains() { return rank() < kFirstEngineRank; }

rl::Group own_side() {
  static const rl::Group side = [] {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, trains() ? 0 : 1, rank(), &comm);
    return rl::Group(comm);
  }();
  return side;
}

at::Tensor fixed_tokens() {
  return at::randint(rl::kVocabulary, {kBatch, kLength}, at::detail::createCPUGenerator(2),
                     at::kLong);
}

/// Magnitudes rise along every dimension and from one expert to the next, so that no scale could
/// stand in for another.
rl::Checkpoint uneven_checkpoint() {
  rl::Checkpoint checkpoint = rl::random_checkpoint(1);
  for (auto& [name, tensor] : checkpoint) {
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      tensor.transpose(dim, -1).mul_(at::linspace(0.5, 1.5, tensor.size(dim)));
    }
    for (std::int64_t expert = 0; expert < rl::kExperts; ++expert) {
      if (name.find(".experts." + std::to_string(expert)) != std::string::npos) {
        tensor.mul_(0.8 + 0.2 * static_cast<double>(expert));
      }
    }
  }
  return checkpoint;
}

Parameters allocate(const LayoutRule& rule) {
  return allocate_parameters(
      rl::model().rollout_tensors({.tp = kRanksPerSide}, trains() ? 0 : own_side().rank()), rule,
      at::kCPU);
}

void fill(const at::Tensor& data, const LocalTensor& local, const rl::Checkpoint& checkpoint) {
  data.zero_();
  for (const Shard& shard : shards_of(local, data)) {
    at::Tensor source = checkpoint.at(shard.name);
    for (std::int64_t dim = 0; dim < source.dim(); ++dim) {
      source = source.narrow(dim, shard.offset[dim], shard.view.size(dim));
    }
    shard.view.copy_(source);
  }
}

}  // namespace

Job::Job(std::string layout, const LayoutRule& rule)
    : layout_(std::move(layout)), everyone_(MPI_COMM_WORLD), side_(own_side()) {
  const World world = mpi_world(MPI_COMM_WORLD);
  if (trains()) {
    learner_.emplace(uneven_checkpoint(), side_);
    broadcaster_.emplace(world, Trainer{.shards = learner_->shards()}, options());
  } else {
    parameters_ = allocate(rule);
    broadcaster_.emplace(world, Rollout{.parameters = parameters_, .engine = 0}, options());
  }
  update();
}

Job::Job(const std::string& layout) : Job(layout, layout_rule(layout)) {}

void Job::update() {
  if (trains()) {
    broadcaster_->update(++version_);
  } else {
    broadcaster_->receive();
  }
}

void Job::learn() {
  at::Tensor sequences = at::empty({kBatch, kLength}, at::kLong);
  if (!trains()) {
    sequences =
        rl::generate(rl::runtime_weights(parameters_, layout_, side_), broadcaster_->gate(),
                     fixed_tokens().narrow(1, 0, 1), kLength, at::detail::createCPUGenerator(3));
  }
  everyone_.broadcast(sequences, kFirstEngineRank);
  if (trains()) {
    learner_->step(sequences);
  }
}

at::Tensor Job::hot_score() const {
  const auto step = trains() ? std::nullopt : std::optional(broadcaster_->gate().enter());
  return score(parameters_);
}

at::Tensor Job::trainer_score() const {
  return rl::forward(rl::checkpoint_weights(checkpoint()), fixed_tokens());
}

Parameters Job::cold_load(const std::string& layout) const {
  const rl::Checkpoint saved = checkpoint();
  Parameters parameters = allocate(layout_rule(layout));
  for (const Parameter& parameter : parameters) {
    const Tensors canonical = parameter.layout->restore(parameter, Overwrite::whole);
    for (std::size_t i = 0; i < canonical.size(); ++i) {
      fill(canonical[i], parameter.canonical[i], saved);
    }
    parameter.layout->post_process(parameter, canonical);
  }
  return parameters;
}

at::Tensor Job::score(const Parameters& parameters) const {
  at::Tensor score =
      trains() ? at::empty({kBatch, kLength, rl::kVocabulary})
               : rl::forward(rl::runtime_weights(parameters, layout_, side_), fixed_tokens());
  everyone_.broadcast(score, kFirstEngineRank);
  return score;
}

/// What the trainer would save. It reaches the other ranks by plain MPI, and ATen rounds it.
rl::Checkpoint Job::checkpoint() const {
  rl::Checkpoint checkpoint = trains() ? learner_->gather() : rl::Checkpoint();
  const Model model = rl::model();
  for (const TensorSpec& spec : model.tensors()) {
    at::Tensor& tensor = checkpoint.try_emplace(spec.name, at::empty(spec.shape)).first->second;
    everyone_.broadcast(tensor, 0);
    tensor = tensor.to(to_scalar_type(spec.dtype)).to(at::kFloat);
  }
  return checkpoint;
}

}  // namespace weightcast::test
