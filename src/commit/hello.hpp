// How ranks introduce themselves, and what follows from everybody's introduction.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "commit/team.hpp"
#include "weightcast/options.hpp"

namespace weightcast::commit {

struct Hello {
  std::string host;
  /// Ranks with equal words here can map one another's memory.
  std::string memory_domain = {};
  std::string gpu = {};  ///< unique in the cluster, or empty
  /// In words, what must be alike for NCCL to connect. Empty in a build without it.
  std::vector<std::string> nccl = {};
  std::vector<std::string> nccl_on_host = {};  ///< likewise, but only among the ranks of one host
  int switch_links = 0;                        ///< the NVLinks to an NVSwitch that NCCL may use
  bool is_trainer = false;
  bool is_rollout = false;
  std::optional<int> engine = std::nullopt;
  /// The options that must be alike, each in words.
  std::vector<std::string> settings = {};
  JobId nonce = 0;  ///< the coordinator's names the job
};

auto fields(Is<Hello> auto& it) {
  return std::tie(it.host, it.memory_domain, it.gpu, it.nccl, it.nccl_on_host, it.switch_links,
                  it.is_trainer, it.is_rollout, it.engine, it.settings, it.nonce);
}

/// By rank, for the members of one epoch.
using Hellos = std::map<int, Hello>;

[[nodiscard]] std::string_view name_of(Transport transport);
[[nodiscard]] std::vector<std::string> describe_settings(const Options& options);

/// Throws PlanError if the ranks disagree on a setting.
void check_settings(const Hellos& hellos);

[[nodiscard]] Team form_team(const Hellos& hellos);
/// Throws PlanError if no rank is a trainer, or there are too few engines.
[[nodiscard]] Rules form_rules(const Hellos& hellos, const Options& options);

/// Numbers each rank's host, from 0. Here and below, a list by rank has a filler in each gap.
[[nodiscard]] std::vector<int> number_nodes(const Hellos& hellos);

/// Why NCCL is not the default for these ranks, if it is not.
[[nodiscard]] std::optional<std::string> obstacle_to_nccl(const Hellos& hellos,
                                                          const Options& options);

/// Never `automatic`. `own` is the World's transport for host memory. Throws PlanError if the ranks
/// cannot use the one that is asked for, or if their NCCLs differ.
[[nodiscard]] Transport choose_transport(const Hellos& hellos, const Options& options,
                                         Transport own);

/// The channels that NCCL should give a peer on another node, for the ranks on the wire. NCCL gives
/// all peers of a rank as many as the worst path within its own node allows, and never compares
/// that between nodes. So the two ends of a link agree only on a number that every node allows.
[[nodiscard]] int choose_nccl_channels(const Hellos& hellos, const std::vector<int>& on_wire);

/// For each rank, the first of those whose rings it may read. Under NCCL, they share a GPU, and
/// that one alone is on the wire: the trainer among them, if there is one.
[[nodiscard]] std::vector<int> find_ring_groups(const Hellos& hellos, const Options& options,
                                                Transport transport);

}  // namespace weightcast::commit
