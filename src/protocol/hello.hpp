// How ranks introduce themselves, and what follows from everybody's introduction.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "protocol/team.hpp"
#include "weightcast/options.hpp"

namespace weightcast::protocol {

struct Hello {
  std::string host;
  std::string gpu;  ///< unique in the cluster, or empty
  bool has_nccl = false;
  std::optional<int> engine = std::nullopt;
  /// A digest of the manifest for each role that the rank has.
  std::optional<std::string> trainer = std::nullopt;
  std::optional<std::string> rollout = std::nullopt;
  /// The options that must be alike, each in words.
  std::vector<std::string> settings = {};
};

auto fields(Is<Hello> auto& it) {
  return std::tie(it.host, it.gpu, it.has_nccl, it.engine, it.trainer, it.rollout, it.settings);
}

[[nodiscard]] std::vector<std::string> describe_settings(const Options& options);

/// Throws PlanError if the ranks disagree on a setting, or none has one of the roles.
[[nodiscard]] Team form_team(const std::vector<Hello>& hellos, Seconds timeout);

/// Numbers each rank's host, from 0.
[[nodiscard]] std::vector<int> number_nodes(const std::vector<Hello>& hellos);

/// Never `automatic`. Throws PlanError if NCCL is asked for and a rank cannot use it.
[[nodiscard]] Transport choose_transport(const std::vector<Hello>& hellos, Transport asked);

}  // namespace weightcast::protocol
