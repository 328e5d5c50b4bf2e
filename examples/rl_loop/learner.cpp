#include "learner.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <utility>

namespace rl {
namespace {

at::Tensor inputs(const at::Tensor& sequences) { return sequences.slice(1, 0, -1); }
at::Tensor sampled(const at::Tensor& sequences) { return sequences.slice(1, 1); }

/// vLLM puts gate above up, and stacks the experts.
at::Tensor fuse(const Checkpoint& checkpoint, const std::string& name) {
  if (const auto found = checkpoint.find(name); found != checkpoint.end()) {
    return found->second;
  }
  if (name.ends_with("gate_up_proj.weight")) {
    const std::string mlp = name.substr(0, name.rfind("gate_up"));
    return at::cat(
        {checkpoint.at(mlp + "gate_proj.weight"), checkpoint.at(mlp + "up_proj.weight")});
  }
  const std::string module = name.substr(0, name.rfind('.') + 1);
  const char* matrix = name.ends_with("w13_weight") ? ".gate_up_proj.weight" : ".down_proj.weight";
  std::vector<at::Tensor> each(kExperts);
  for (std::int64_t e = 0; e < kExperts; ++e) {
    each[e] = fuse(checkpoint, module + std::to_string(e) + matrix);
  }
  return at::stack(each);
}

}  // namespace

at::Tensor rewards(const at::Tensor& sequences) {
  return (sampled(sequences) == (inputs(sequences) + 1) % kVocabulary).to(at::kFloat);
}

Weights checkpoint_weights(Checkpoint checkpoint) {
  return {.read = std::bind_front(fuse, std::move(checkpoint))};
}

Learner::Learner(const Checkpoint& initial, Group ranks) : ranks_(ranks) {
  for (const auto& [name, whole] : initial) {
    const at::Tensor master = ranks.share(whole).clone();
    rows_[name] = {master, at::zeros_like(master), at::zeros_like(master)};
  }
}

std::vector<weightcast::Shard> Learner::shards() const {
  const weightcast::Model policy = model();
  std::vector<weightcast::Shard> shards;
  for (const auto& [name, dtype, shape] : policy.tensors()) {
    const at::Tensor& master = rows_.at(name).master;
    auto offset = weightcast::Shape::zeros(shape.size());
    offset[0] = ranks_.rank() * master.size(0);
    shards.push_back(
        {.name = name, .shape = shape, .offset = offset, .view = master, .dtype = dtype});
  }
  return shards;
}

Checkpoint Learner::gather() const {
  Checkpoint whole;
  for (const auto& [name, rows] : rows_) {
    whole[name] = ranks_.gather(rows.master).detach();
  }
  return whole;
}

void Learner::step(const at::Tensor& sequences) {
  const Checkpoint whole = gather();
  for (const auto& [name, tensor] : whole) {
    tensor.requires_grad_();
  }

  const at::Tensor batch = ranks_.share(sequences);
  const at::Tensor surprise = -forward(checkpoint_weights(whole), inputs(batch))
                                   .gather(-1, sampled(batch).unsqueeze(-1))
                                   .squeeze(-1);
  // A little reward for surprise keeps the policy exploring.
  const at::Tensor reward = rewards(batch) + 0.1 * surprise.detach();
  ((reward - reward.mean()) * surprise).mean().backward();

  ++steps_;
  for (const auto& [name, tensor] : whole) {
    if (tensor.grad().defined()) {  // the router's bias only picks, so it has none
      adam(rows_.at(name), ranks_.share(ranks_.sum(tensor.grad())) / ranks_.size());
    }
  }
}

void Learner::adam(Rows& rows, const at::Tensor& gradient) const {
  constexpr double kRate = 2e-4;
  constexpr double kBeta1 = 0.9;
  constexpr double kBeta2 = 0.99;
  rows.mean.lerp_(gradient, 1 - kBeta1);
  rows.square.lerp_(gradient.square(), 1 - kBeta2);
  const at::Tensor spread = (rows.square / (1 - std::pow(kBeta2, steps_))).sqrt() + 1e-8;
  rows.master.addcdiv_(rows.mean, spread, -kRate / (1 - std::pow(kBeta1, steps_)));
}

}  // namespace rl
