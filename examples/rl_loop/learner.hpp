// The trainer side: a toy reward, and policy-gradient steps on FP32 master weights.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "policy.hpp"
#include "weightcast/shard.hpp"

namespace rl {

/// The task is to count, as in 7 8 9 0 1. Each sampled digit that follows its predecessor earns 1.
[[nodiscard]] at::Tensor rewards(const at::Tensor& sequences);

/// Reads a checkpoint's tensors as the forward pass names them, and keeps their gradients.
[[nodiscard]] Weights checkpoint_weights(Checkpoint checkpoint);

/// One trainer rank. As in FSDP, it holds a share of each tensor's rows, with their optimizer
/// state, and learns from a share of each batch.
class Learner {
 public:
  Learner(const Checkpoint& initial, Group ranks);

  /// Views of the master weights, which travel in the model's dtype.
  [[nodiscard]] std::vector<weightcast::Shard> shards() const;

  /// The whole tensors. Every trainer rank calls this together, and likewise `step`.
  [[nodiscard]] Checkpoint gather() const;

  /// One step of REINFORCE with Adam, on the whole batch [sequences, length].
  void step(const at::Tensor& sequences);

 private:
  struct Rows {
    at::Tensor master;
    at::Tensor mean;    ///< of the gradient
    at::Tensor square;  ///< likewise
  };

  void adam(Rows& rows, const at::Tensor& gradient) const;

  Group ranks_;
  std::map<std::string, Rows> rows_;
  int steps_ = 0;
};

}  // namespace rl
