#include "checkpoint/fused_experts.hpp"

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "checkpoint/json_walk.hpp"
#include "weightcast/error.hpp"

namespace weightcast::checkpoint {
namespace {

constexpr std::string_view kFusedBlock = ".mlp.";

/// How checkpoints name a block of experts, and the matrices of each.
struct Naming {
  std::string_view block;
  std::array<std::string_view, 2> gate_up;
  std::array<std::string_view, 1> down;
};

constexpr auto kNamings = std::to_array<Naming>({
    {kFusedBlock, {"gate_proj", "up_proj"}, {"down_proj"}},
    {".block_sparse_moe.", {"w1", "w3"}, {"w2"}},
});

constexpr std::string_view kScaleSuffix = "_scale_inv";

std::string expert_name(std::string_view block, std::int64_t expert, std::string_view matrix) {
  return text(block, "experts.", expert, '.', matrix, ".weight");
}

void split(const StoredTensor& fused, const std::string& block,
           std::span<const std::string_view> matrices, std::vector<StoredTensor>& into) {
  const Shape& shape = fused.spec.shape;
  const std::int64_t count = std::ssize(matrices);
  if (shape.size() != 3 || shape[1] % count != 0) {
    throw CheckpointError(text("its fused experts ", quote(fused.spec.name), " have the shape ",
                               shape, ", not [experts, ", count, " * rows, columns]"));
  }
  if (shape[0] > (kMaxCheckpointTensors - std::ssize(into)) / count) {
    throw CheckpointError(
        text("its fused experts make more tensors than the limit of ", kMaxCheckpointTensors));
  }
  // Empty experts are refused, or a few bytes of header could expand to a million tensors.
  if (shape.elements() == 0) {
    throw CheckpointError(
        text("its fused experts ", quote(fused.spec.name), " are empty, with the shape ", shape));
  }
  const std::string_view suffix = fused.spec.name.ends_with(kScaleSuffix) ? kScaleSuffix : "";
  std::int64_t offset = fused.offset;
  for (std::int64_t expert = 0; expert < shape[0]; ++expert) {
    for (const std::string_view matrix : matrices) {
      const Shape rows_and_columns = {shape[1] / count, shape[2]};
      into.push_back(
          {{text(expert_name(block, expert, matrix), suffix), fused.spec.dtype, rows_and_columns},
           fused.file,
           offset});
      offset += into.back().spec.bytes();
    }
  }
}

}  // namespace

std::vector<StoredTensor> split_fused_experts(std::vector<StoredTensor> stored,
                                              const std::vector<TensorSpec>& expected) {
  std::unordered_set<std::string_view> wanted;
  for (const TensorSpec& spec : expected) {
    wanted.insert(spec.name);
  }

  std::vector<StoredTensor> result;
  const auto translate = [&](const StoredTensor& tensor) {
    const std::string_view name = tensor.spec.name;
    const std::size_t at = name.rfind(kFusedBlock);
    if (at == std::string_view::npos || wanted.contains(name)) {
      return false;
    }
    const std::string_view leaf = name.substr(at + kFusedBlock.size());
    const std::string_view weight =
        leaf.substr(0, leaf.size() - (leaf.ends_with(kScaleSuffix) ? kScaleSuffix.size() : 0));
    for (const Naming& naming : kNamings) {
      const std::string block = text(name.substr(0, at), naming.block);
      if (!wanted.contains(expert_name(block, 0, naming.down[0]))) {
        continue;
      }
      if (weight == "experts.gate_up_proj") {
        split(tensor, block, naming.gate_up, result);
      } else if (weight == "experts.down_proj") {
        split(tensor, block, naming.down, result);
      } else {
        // The router is renamed together with its block of experts.
        result.push_back(tensor);
        result.back().spec.name = text(block, leaf);
      }
      return true;
    }
    return false;
  };
  for (StoredTensor& tensor : stored) {
    if (!translate(tensor)) {
      result.push_back(std::move(tensor));
    }
  }
  return result;
}

}  // namespace weightcast::checkpoint
