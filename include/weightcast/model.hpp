// From a `config.json` and parallel sizes to the tensors that each rank holds.
#pragma once

#include <filesystem>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast {

/// Megatron's parallel sizes. Its `tp * dp * pp` ranks are in Megatron's order.
struct TrainerSizes {
  int tp = 1;
  int pp = 1;
  int vpp = 1;  ///< virtual stages on each pipeline rank
  int dp = 1;
  int ep = 1;
  int etp = 1;

  [[nodiscard]] int ranks() const { return tp * dp * pp; }
};

/// vLLM's parallel sizes. Within an engine, rank = stage * tp + t.
struct RolloutSizes {
  int tp = 1;
  int pp = 1;
  int ep = 1;  ///< 1, or equal to `tp`
  int replicas = 1;

  [[nodiscard]] int ranks_per_engine() const { return tp * pp; }
  [[nodiscard]] int ranks() const { return ranks_per_engine() * replicas; }
};

class Model {
 public:
  /// Reads `config.json` in a Hugging Face folder.
  [[nodiscard]] static Model open(const std::filesystem::path& folder);

  /// Every tensor, as the checkpoint names and shapes it.
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const;

  /// What a trainer rank holds, under Megatron's names.
  [[nodiscard]] std::vector<LocalTensor> trainer_tensors(const TrainerSizes& sizes, int rank) const;
  /// What a rank of an engine holds, under vLLM's names.
  [[nodiscard]] std::vector<LocalTensor> rollout_tensors(const RolloutSizes& sizes, int rank) const;
};

}  // namespace weightcast
