// The memory that a real trainer or engine would hold, for one rank of `weightcast sync`.
#pragma once

#include <vector>

#include "cli/flags.hpp"
#include "cli/models.hpp"
#include "weightcast/layout.hpp"
#include "weightcast/shard.hpp"

namespace weightcast::cli {

/// The ranks of a host take its GPUs in turn. Without any, weights stay in host memory.
[[nodiscard]] at::Device choose_device(int local_rank);
/// Makes `device` current, and limits ATen to `cores` threads, or fewer if OMP_NUM_THREADS does.
void use_on_this_thread(at::Device device, int cores);

[[nodiscard]] std::vector<Shard> allocate_shards(const std::vector<LocalTensor>& locals,
                                                 at::Device device);
/// Writes a version into a trainer's shards, as a training step would.
void load(const std::vector<Shard>& shards, Version version, const Models& models,
          const Flags& flags);

/// Every byte is 0xFF, so that a dump shows any that no update wrote.
[[nodiscard]] std::vector<Parameter> allocate_poisoned(const std::vector<LocalTensor>& locals,
                                                       const LayoutRule& layouts,
                                                       at::Device device);

}  // namespace weightcast::cli
