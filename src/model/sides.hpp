// How Megatron and vLLM shard a catalog. `shard` takes sizes that have passed `check`.
#pragma once

#include <vector>

#include "model/catalog.hpp"
#include "weightcast/model.hpp"

namespace weightcast::model {

namespace megatron {
void check(const Catalog& catalog, const TrainerSizes& sizes);
[[nodiscard]] std::vector<LocalTensor> shard(const Catalog& catalog, const TrainerSizes& sizes,
                                             int rank);
}  // namespace megatron

namespace vllm {
void check(const Catalog& catalog, const RolloutSizes& sizes);
[[nodiscard]] std::vector<LocalTensor> shard(const Catalog& catalog, const RolloutSizes& sizes,
                                             int rank);
}  // namespace vllm

}  // namespace weightcast::model
