// Turns what the ranks saw and measured into errors and warnings. The functions are pure.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "weightcast/setup.hpp"

namespace weightcast::cli {

/// What one rank sees.
struct RankInfo {
  std::string host;
  int cores = 0;  ///< its share of those that its host's ranks may use
  std::string mpi;
  Setup setup;
  bool torch_sees_gpu = false;
  int gpu = 0;                                        ///< its own, if `setup.gpus` has any
  std::map<std::string, std::string> variables = {};  ///< those that begin with NCCL_ or UCX_

  [[nodiscard]] std::optional<Setup::Gpu> own_gpu() const;
  /// "1.22.0 with RDMA, CUDA", or "none".
  [[nodiscard]] std::string ucx() const;
};

/// One direction between two ranks.
struct Link {
  int from = 0;
  int to = 0;
  bool between_hosts = false;

  std::string transport = {};
  double bytes_per_second = 0;
  std::string failure = {};  ///< empty if the link works, and otherwise those two are unset
  bool is_staged = false;    ///< the mode of the updates that measure it
};

struct Finding {
  enum class Severity : std::uint8_t {
    warning,  ///< a job would run, perhaps slowly
    error,    ///< a job would fail or hang
  };
  Severity severity;
  std::string message;
};

[[nodiscard]] std::vector<Finding> diagnose(const std::vector<RankInfo>& infos);
[[nodiscard]] std::vector<Finding> diagnose(const std::vector<Link>& links,
                                            const std::vector<std::string>& hosts);

/// The links to measure, given each rank's host: a ring within each host, and for each local
/// rank, a ring across the hosts. A round's links share no rank, and no two of them a host's
/// network, so they can be measured at once.
[[nodiscard]] std::vector<std::vector<Link>> plan_rounds(const std::vector<std::string>& hosts);

}  // namespace weightcast::cli
