// How ranks introduce themselves, and what follows from everybody's introduction.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "protocol/team.hpp"
#include "weightcast/options.hpp"

namespace weightcast::protocol {

struct Hello {
  std::string host;
  /// Ranks with equal words here can map one another's memory.
  std::string memory_domain = {};
  std::string gpu = {};  ///< unique in the cluster, or empty
  /// In words, what must be alike for NCCL to connect. Empty in a build without it.
  std::vector<std::string> nccl = {};
  bool is_trainer = false;
  bool is_rollout = false;
  std::optional<int> engine = std::nullopt;
  /// The options that must be alike, each in words.
  std::vector<std::string> settings = {};
};

auto fields(Is<Hello> auto& it) {
  return std::tie(it.host, it.memory_domain, it.gpu, it.nccl, it.is_trainer, it.is_rollout,
                  it.engine, it.settings);
}

[[nodiscard]] std::string_view name_of(Transport transport);
[[nodiscard]] std::vector<std::string> describe_settings(const Options& options);

/// Throws PlanError if the ranks disagree on a setting, or none has one of the roles.
[[nodiscard]] Team form_team(const std::vector<Hello>& hellos, Seconds timeout);

/// Numbers each rank's host, from 0.
[[nodiscard]] std::vector<int> number_nodes(const std::vector<Hello>& hellos);

/// Why NCCL is not the default for these ranks, if it is not.
[[nodiscard]] std::optional<std::string> obstacle_to_nccl(const std::vector<Hello>& hellos,
                                                          const Options& options);

/// Never `automatic`. `own` is the World's transport for host memory. Throws PlanError if the ranks
/// cannot use the one that is asked for, or if their NCCLs differ.
[[nodiscard]] Transport choose_transport(const std::vector<Hello>& hellos, const Options& options,
                                         Transport own);

/// For each rank, the first of those whose rings it may read. Under NCCL, they share a GPU, and
/// that one alone is on the wire: the trainer among them, if there is one.
[[nodiscard]] std::vector<int> find_neighbourhoods(const std::vector<Hello>& hellos,
                                                   const Options& options, Transport transport);

}  // namespace weightcast::protocol
