// What follows from where the members run: the transport, and which ranks share rings.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "membership/view.hpp"

namespace weightcast::membership {

/// The options that must be alike on all ranks, each in words.
[[nodiscard]] std::vector<std::string> describe_settings(const Options& options);
/// Throws PlanError unless that rank's settings are those of rank 0.
void check_settings(const std::vector<std::string>& expected, int rank,
                    const std::vector<std::string>& settings);

/// Numbers each rank's host, from 0. Here and below, a list by rank has a filler in each gap.
[[nodiscard]] std::vector<int> number_nodes(const Members& members);

/// Returns why NCCL is not the default for these ranks, or nothing if it is.
[[nodiscard]] std::optional<std::string> obstacle_to_nccl(const Members& members,
                                                          const Options& options);

/// Whether a joining rank has to load UCX and describe it, because the job may run on it. Loading
/// hooks the process's memory calls, so other ranks leave it alone. `own` is as below, and `chosen`
/// is `automatic` until the job has formed.
[[nodiscard]] bool should_load_ucx(const Member& member, const Options& options, Transport own,
                                   Transport chosen);

/// Returns why these ranks do not fall back from NCCL to UCX by default, or nothing if they do.
[[nodiscard]] std::optional<std::string> obstacle_to_ucx(const Members& members);

/// Chooses a transport other than `automatic`. `own` is the World's transport for host memory.
/// Throws PlanError if the ranks cannot use the one that is asked for, or if their NCCLs differ,
/// and UsageError if a rank listens where the others cannot reach it.
[[nodiscard]] Transport choose_transport(const Members& members, const Options& options,
                                         Transport own);

/// The channels that NCCL should give a peer on another node, for the ranks that it connects. NCCL
/// gives all peers of a rank as many as the worst path within its own node allows, and never
/// compares that between nodes. So the two ends of a link agree only on a number that every node
/// allows.
[[nodiscard]] int choose_nccl_channels(const Members& members, const std::vector<int>& connected);

/// Whether the transport takes these ranks' buckets from GPU memory.
[[nodiscard]] bool has_rings_on_gpus(const Members& members, Transport transport);

/// Returns, for each rank, the first rank of the group that shares rings with it. With rings on
/// GPUs, a group shares a GPU and only its first rank uses the transport. That is the group's
/// trainer rank, if it has one.
[[nodiscard]] std::vector<int> find_ring_groups(const Members& members, const Options& options,
                                                Transport transport);

}  // namespace weightcast::membership
