// Derives the tensors that each rank holds from a `config.json` and the parallel sizes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast {

struct Family;  // weightcast/family.hpp

/// Megatron's parallel sizes. Its `tp * dp * pp` ranks are in Megatron's order.
struct TrainerSizes {
  int tp = 1;
  int pp = 1;
  int vpp = 1;  ///< virtual stages on each pipeline rank
  int dp = 1;
  int ep = 1;
  int etp = 1;
  /// Megatron's `num_layers_in_first_pipeline_stage` and `num_layers_in_last_pipeline_stage`, or 0
  /// for the same share as the other stages. If both are 0 and the layers do not divide evenly,
  /// these two stages get fewer.
  int first_layers = 0;
  int last_layers = 0;

  /// May overflow for sizes that `Model::check` refuses.
  [[nodiscard]] int ranks() const { return tp * dp * pp; }
};

/// vLLM's parallel sizes. Within an engine, rank = (d * pp + stage) * tp + t.
struct RolloutSizes {
  int tp = 1;
  int pp = 1;
  int ep = 1;  ///< 1, or `tp * dp` for `--enable-expert-parallel`
  int replicas = 1;
  /// Data-parallel groups within one engine. Each has its own attention, and all share the experts.
  int dp = 1;

  /// These may overflow for sizes that `Model::check` refuses.
  [[nodiscard]] int ranks_per_engine() const { return tp * pp * dp; }
  [[nodiscard]] int ranks() const { return ranks_per_engine() * replicas; }
};

/// A model's tensors, and how each side shards them. Copies are cheap and independent.
class Model {
 public:
  /// Reads `config.json` in a Hugging Face folder, or throws ModelError. A `family` such as "llama"
  /// overrides the file's `model_type`, for a model that is built like a known one.
  [[nodiscard]] static Model open(const std::filesystem::path& folder,
                                  std::string_view family = {});
  [[nodiscard]] static Model open(const std::filesystem::path& folder, const Family& family);

  /// The same, from the text of a `config.json`.
  [[nodiscard]] static Model parse(std::string_view json, std::string_view family = {});
  [[nodiscard]] static Model parse(std::string_view json, const Family& family);

  /// The name of its family.
  [[nodiscard]] const std::string& family() const;

  /// Every tensor, as the checkpoint names and shapes it. Here and in a rank's lists, the scale of
  /// an FP8 weight directly follows it. Valid until the next `adopt`.
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const;

  /// Checks a checkpoint's tensors against the model, and takes their dtypes, and with them which
  /// are quantised. One CheckpointError names those that are missing, unknown, wrongly shaped,
  /// fused with another dtype, or at odds with their scale; the model is then unchanged.
  ///
  /// FP8 checkpoints have a `weight_scale_inv` for 128 x 128 blocks or, from compressed-tensors, a
  /// `weight_scale` for rows. Until this call, the config's targets and exclusions say which
  /// weights are FP8.
  void adopt(const std::vector<TensorSpec>& stored);
  /// The stored tensors that the last `adopt` knew to be harmless and left out: a copy of a tied
  /// head, rotary frequencies, and multi-token-prediction layers.
  [[nodiscard]] const std::vector<std::string>& ignored() const;

  /// Throws ModelError unless Megatron can shard the model in this way.
  void check(const TrainerSizes& sizes) const;
  /// Throws ModelError unless vLLM can shard the model in this way without cutting an FP8 block.
  void check(const RolloutSizes& sizes) const;

  // A tensor may have no parts: a small vocabulary leaves the last ranks nothing but padding.

  /// What a trainer rank holds, under Megatron's names. Layers and experts have local numbers, and
  /// with `vpp` above 1 each name starts with its virtual chunk, as in `model0.`.
  ///
  /// The vocabulary is padded to a multiple of 128 * tp. The values are the checkpoint's. Megatron
  /// itself subtracts 1 from the norm weight of Qwen3.5's delta net, so `from_megatron` needs a
  /// converter for that model.
  [[nodiscard]] std::vector<LocalTensor> trainer_tensors(const TrainerSizes& sizes, int rank) const;
  /// What a rank of an engine holds, under vLLM's names. `rank` is below `ranks_per_engine()`.
  ///
  /// The vocabulary is padded to a multiple of 64. Layers that `pp` leaves over go to the
  /// second-last stage, the third-last, and so on, as in vLLM.
  [[nodiscard]] std::vector<LocalTensor> rollout_tensors(const RolloutSizes& sizes, int rank) const;

 private:
  struct State;

  explicit Model(State state);

  std::shared_ptr<const State> state_;
};

}  // namespace weightcast
