#include "cli/doctor/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <utility>

#include "base/text.hpp"
#include "cli/rank_texts.hpp"
#include "cli/values.hpp"

namespace weightcast::cli {
namespace {

using Severity = Finding::Severity;

/// Collects findings about the ranks.
class Checks {
 public:
  explicit Checks(const std::vector<RankInfo>& infos) : infos_(infos) {}

  /// Ranks for which `property` gives nothing are left out.
  void expect_alike(Severity severity, const std::string& what, const char* consequence,
                    const std::function<std::optional<std::string>(const RankInfo&)>& property) {
    TextsByRank texts;
    for (int rank = 0; rank < std::ssize(infos_); ++rank) {
      if (std::optional<std::string> value = property(infos_[rank])) {
        texts[rank] = std::move(*value);
      }
    }
    if (const std::optional<std::string> differences = describe_differences(texts)) {
      findings_.push_back({severity, text(what, " differs: ", *differences, ". ", consequence)});
    }
  }

  void expect_none(Severity severity, const char* problem,
                   const std::function<bool(const RankInfo&)>& has_problem) {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(infos_); ++rank) {
      if (has_problem(infos_[rank])) {
        ranks.push_back(rank);
      }
    }
    if (!ranks.empty()) {
      findings_.push_back({severity, text(format_numbers("rank", ranks), ": ", problem)});
    }
  }

  [[nodiscard]] std::vector<Finding> findings() && { return std::move(findings_); }

 private:
  const std::vector<RankInfo>& infos_;
  std::vector<Finding> findings_;
};

std::optional<std::string> if_gpu(const RankInfo& info, const std::string& value) {
  return info.own_gpu() ? std::optional(value) : std::nullopt;
}

void check_software(Checks& checks) {
  constexpr const char* kRemedy = "Install the same one on every host.";
  checks.expect_alike(Severity::error, "weightcast", kRemedy,
                      [](const RankInfo& info) { return info.setup.weightcast; });
  checks.expect_alike(Severity::error, "MPI", kRemedy, &RankInfo::mpi);
  checks.expect_alike(Severity::error, "NCCL", kRemedy,
                      [](const RankInfo& info) { return if_gpu(info, info.setup.nccl); });
  checks.expect_alike(Severity::warning, "torch", "Layouts and logits may then differ too.",
                      [](const RankInfo& info) { return info.setup.torch; });
  checks.expect_alike(Severity::warning, "UCX", "A job uses only what every rank's UCX has.",
                      &RankInfo::ucx);
  checks.expect_none(Severity::warning,
                     "one core, which two busy threads must share. Launch with --bind-to none, or "
                     "with fewer ranks.",
                     [](const RankInfo& info) { return info.cores == 1; });
}

void check_gpus(Checks& checks, const std::vector<RankInfo>& infos) {
  checks.expect_none(Severity::error,
                     "weightcast was built without CUDA, but torch sees a GPU. Build again with "
                     "WEIGHTCAST_CUDA=ON.",
                     [](const RankInfo& it) { return it.torch_sees_gpu && it.setup.nccl.empty(); });
  checks.expect_none(Severity::warning,
                     "there is a GPU, but torch has no CUDA, so weights stay in host memory.",
                     [](const RankInfo& it) { return it.own_gpu() && !it.setup.torch_has_cuda; });
  checks.expect_none(
      Severity::warning,
      "no GPU is visible, so weights cannot go over NCCL. Check the driver and "
      "CUDA_VISIBLE_DEVICES.",
      [](const RankInfo& it) { return it.setup.torch_has_cuda && !it.torch_sees_gpu; });

  std::map<std::string, int> users;
  for (const RankInfo& info : infos) {
    if (const std::optional<Setup::Gpu> gpu = info.own_gpu()) {
      ++users[gpu->uuid];
    }
  }
  checks.expect_none(
      Severity::warning,
      "on a GPU with another rank. If two of them train, weights cannot go over NCCL.",
      [&](const RankInfo& info) {
        const std::optional<Setup::Gpu> gpu = info.own_gpu();
        return gpu && users[gpu->uuid] > 1;
      });
  checks.expect_alike(
      Severity::warning, "The GPU", "The slowest GPU limits every update.",
      [](const RankInfo& it) { return if_gpu(it, it.own_gpu().value_or(Setup::Gpu()).model); });
  checks.expect_alike(Severity::warning, "The driver's CUDA", "NCCL may set up hosts differently.",
                      [](const RankInfo& info) { return if_gpu(info, info.setup.driver); });
}

void check_variables(Checks& checks, const std::vector<RankInfo>& infos) {
  std::set<std::string> names;
  for (const RankInfo& info : infos) {
    for (const auto& variable : info.variables) {
      names.insert(variable.first);
    }
  }
  for (const std::string& name : names) {
    checks.expect_alike(Severity::warning, name, "Unless that is meant, export it to every rank.",
                        [&](const RankInfo& info) {
                          const auto found = info.variables.find(name);
                          return found == info.variables.end() ? "unset" : found->second;
                        });
  }
}

std::pair<bool, std::string> kind_of(const Link& link) {
  return {link.between_hosts, link.transport};
}

/// Sends from each of `ring` to the next. Neighbouring links go in different rounds, and the link
/// that closes an odd ring needs a third.
void add_ring(const std::vector<int>& ring, bool between_hosts,
              std::array<std::vector<Link>, 3>& rounds) {
  for (std::size_t at = 0; ring.size() > 1 && at < ring.size(); ++at) {
    const std::size_t next = (at + 1) % ring.size();
    rounds.at(next == 0 && at % 2 == 0 ? 2 : at % 2)
        .push_back({ring[at], ring[next], between_hosts});
  }
}

}  // namespace

std::optional<Setup::Gpu> RankInfo::own_gpu() const {
  return setup.gpus.empty() ? std::nullopt : std::optional(setup.gpus.at(gpu));
}

std::string RankInfo::ucx() const {
  std::string words = setup.ucx.version.empty() ? "none" : setup.ucx.version;
  const char* separator = " with ";
  for (const auto& [has, feature] : {std::pair(setup.ucx.has_rdma, "RDMA"),
                                     {setup.ucx.has_cuda, "CUDA"},
                                     {setup.ucx.has_cuda_ipc, "CUDA IPC"}}) {
    if (has) {
      words += text(std::exchange(separator, ", "), feature);
    }
  }
  return words;
}

std::vector<Finding> diagnose(const std::vector<RankInfo>& infos) {
  Checks checks(infos);
  check_software(checks);
  check_gpus(checks, infos);
  check_variables(checks, infos);
  return std::move(checks).findings();
}

std::vector<Finding> diagnose(const std::vector<Link>& links,
                              const std::vector<std::string>& hosts) {
  // One bad host spoils two links of a ring, so the best link is a safer baseline than the median.
  std::map<std::pair<bool, std::string>, double> best;
  for (const Link& link : links) {
    best[kind_of(link)] = std::max(best[kind_of(link)], link.bytes_per_second);
  }
  std::vector<Finding> findings;
  for (const Link& link : links) {
    const std::string name =
        text("The link from rank ", link.from, " on ", hosts.at(link.from), " to rank ", link.to,
             " on ", hosts.at(link.to), link.is_staged ? ", in staged mode," : "");
    if (!link.failure.empty()) {
      findings.push_back(
          {Severity::error,
           text(name, " failed. This error calls its ends ranks 0 and 1: ", link.failure)});
    } else if (link.bytes_per_second < best[kind_of(link)] / 2) {
      findings.push_back(
          {Severity::warning, text(name, " carries ", format_rate(link.bytes_per_second),
                                   ", and the best of its kind ", format_rate(best[kind_of(link)]),
                                   ". The slowest link limits every relay.")});
    }
  }
  return findings;
}

std::vector<std::vector<Link>> plan_rounds(const std::vector<std::string>& hosts) {
  TextsByRank by_rank;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    by_rank[rank] = hosts[rank];
  }
  std::array<std::vector<Link>, 3> within;
  std::map<std::size_t, std::vector<int>> by_local_rank;
  for (const auto& [host, ranks] : group_ranks(by_rank)) {
    add_ring(ranks, false, within);
    for (std::size_t local_rank = 0; local_rank < ranks.size(); ++local_rank) {
      by_local_rank[local_rank].push_back(ranks[local_rank]);
    }
  }
  std::vector<std::vector<Link>> rounds(within.begin(), within.end());
  for (const auto& [local_rank, ranks] : by_local_rank) {
    std::array<std::vector<Link>, 3> across;
    add_ring(ranks, true, across);
    rounds.insert(rounds.end(), across.begin(), across.end());
  }
  std::erase_if(rounds, [](const std::vector<Link>& round) { return round.empty(); });
  return rounds;
}

}  // namespace weightcast::cli
