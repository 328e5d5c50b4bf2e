#include "cli/doctor/diagnosis.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <utility>

#include "base/text.hpp"
#include "cli/groups.hpp"
#include "cli/values.hpp"

namespace weightcast::cli {
namespace {

using Severity = Finding::Severity;

class Examination {
 public:
  explicit Examination(const std::vector<View>& views) : views_(views) {}

  /// Ranks for which `property` gives nothing are left out.
  void expect_alike(Severity severity, const std::string& what, const char* consequence,
                    const std::function<std::optional<std::string>(const View&)>& property) {
    TextsByRank texts;
    for (int rank = 0; rank < std::ssize(views_); ++rank) {
      if (std::optional<std::string> value = property(views_[rank])) {
        texts[rank] = std::move(*value);
      }
    }
    if (const std::optional<std::string> sides = describe_differences(texts)) {
      findings_.push_back({severity, text(what, " differs: ", *sides, ". ", consequence)});
    }
  }

  void expect_none(Severity severity, const char* complaint,
                   const std::function<bool(const View&)>& is_afflicted) {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(views_); ++rank) {
      if (is_afflicted(views_[rank])) {
        ranks.push_back(rank);
      }
    }
    if (!ranks.empty()) {
      findings_.push_back({severity, text(format_numbers("rank", ranks), ": ", complaint)});
    }
  }

  [[nodiscard]] std::vector<Finding> findings() && { return std::move(findings_); }

 private:
  const std::vector<View>& views_;
  std::vector<Finding> findings_;
};

std::optional<std::string> if_gpu(const View& view, const std::string& value) {
  return view.own_gpu() ? std::optional(value) : std::nullopt;
}

void examine_software(Examination& exam) {
  constexpr const char* kRemedy = "Install the same one on every host.";
  exam.expect_alike(Severity::error, "weightcast", kRemedy,
                    [](const View& view) { return view.setup.weightcast; });
  exam.expect_alike(Severity::error, "MPI", kRemedy, &View::mpi);
  exam.expect_alike(Severity::error, "NCCL", kRemedy,
                    [](const View& view) { return if_gpu(view, view.setup.nccl); });
  exam.expect_alike(Severity::warning, "torch", "Layouts and logits may then differ too.",
                    [](const View& view) { return view.setup.torch; });
  exam.expect_none(Severity::warning,
                   "one core, which two busy threads must share. Launch with --bind-to none, or "
                   "with fewer ranks.",
                   [](const View& view) { return view.cores == 1; });
}

void examine_gpus(Examination& exam, const std::vector<View>& views) {
  exam.expect_none(Severity::error,
                   "weightcast was built without CUDA, but torch sees a GPU. Build again with "
                   "WEIGHTCAST_CUDA=ON.",
                   [](const View& it) { return it.torch_sees_gpu && it.setup.nccl.empty(); });
  exam.expect_none(Severity::warning,
                   "there is a GPU, but torch has no CUDA, so weights stay in host memory.",
                   [](const View& it) { return it.own_gpu() && !it.setup.torch_has_cuda; });
  exam.expect_none(Severity::warning,
                   "no GPU is visible, so weights cannot go over NCCL. Check the driver and "
                   "CUDA_VISIBLE_DEVICES.",
                   [](const View& it) { return it.setup.torch_has_cuda && !it.torch_sees_gpu; });

  std::map<std::string, int> users;
  for (const View& view : views) {
    if (const std::optional<Setup::Gpu> gpu = view.own_gpu()) {
      ++users[gpu->uuid];
    }
  }
  exam.expect_none(Severity::warning,
                   "on a GPU with another rank. If two of them train, weights cannot go over NCCL.",
                   [&](const View& view) {
                     const std::optional<Setup::Gpu> gpu = view.own_gpu();
                     return gpu && users[gpu->uuid] > 1;
                   });
  exam.expect_alike(Severity::warning, "The GPU", "The slowest sets the pace.", [](const View& it) {
    return if_gpu(it, it.own_gpu().value_or(Setup::Gpu()).model);
  });
  exam.expect_alike(Severity::warning, "The driver's CUDA", "NCCL may set up hosts differently.",
                    [](const View& view) { return if_gpu(view, view.setup.driver); });
}

void examine_variables(Examination& exam, const std::vector<View>& views) {
  std::set<std::string> names;
  for (const View& view : views) {
    for (const auto& variable : view.variables) {
      names.insert(variable.first);
    }
  }
  for (const std::string& name : names) {
    exam.expect_alike(Severity::warning, name, "Unless that is meant, export it to every rank.",
                      [&](const View& view) {
                        const auto found = view.variables.find(name);
                        return found == view.variables.end() ? "unset" : found->second;
                      });
  }
}

std::pair<bool, std::string> kind_of(const Link& link) {
  return {link.between_hosts, link.transport};
}

/// Sends from each of `ring` to the next. Neighbouring links take turns, and the link that closes
/// an odd ring needs a third.
void add_ring(const std::vector<int>& ring, bool between_hosts,
              std::array<std::vector<Link>, 3>& turns) {
  for (std::size_t at = 0; ring.size() > 1 && at < ring.size(); ++at) {
    const std::size_t next = (at + 1) % ring.size();
    turns.at(next == 0 && at % 2 == 0 ? 2 : at % 2)
        .push_back({ring[at], ring[next], between_hosts});
  }
}

}  // namespace

std::optional<Setup::Gpu> View::own_gpu() const {
  return setup.gpus.empty() ? std::nullopt : std::optional(setup.gpus.at(gpu));
}

std::vector<Finding> diagnose(const std::vector<View>& views) {
  Examination exam(views);
  examine_software(exam);
  examine_gpus(exam, views);
  examine_variables(exam, views);
  return std::move(exam).findings();
}

std::vector<Finding> diagnose(const std::vector<Link>& links,
                              const std::vector<std::string>& hosts) {
  // One bad host spoils two links of a ring, so the best link is a safer norm than the median.
  std::map<std::pair<bool, std::string>, double> best;
  for (const Link& link : links) {
    best[kind_of(link)] = std::max(best[kind_of(link)], link.bytes_per_second);
  }
  std::vector<Finding> findings;
  for (const Link& link : links) {
    const std::string name = text("The link from rank ", link.from, " on ", hosts.at(link.from),
                                  " to rank ", link.to, " on ", hosts.at(link.to));
    if (!link.failure.empty()) {
      findings.push_back(
          {Severity::error, text(name, " failed. With those as ranks 0 and 1: ", link.failure)});
    } else if (link.bytes_per_second < best[kind_of(link)] / 2) {
      findings.push_back(
          {Severity::warning, text(name, " carries ", format_rate(link.bytes_per_second),
                                   ", and the best of its kind ", format_rate(best[kind_of(link)]),
                                   ". A relay goes at its slowest link.")});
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
  std::map<std::size_t, std::vector<int>> by_place;
  for (const auto& [host, ranks] : group_ranks(by_rank)) {
    add_ring(ranks, false, within);
    for (std::size_t place = 0; place < ranks.size(); ++place) {
      by_place[place].push_back(ranks[place]);
    }
  }
  std::vector<std::vector<Link>> rounds(within.begin(), within.end());
  for (const auto& [place, ranks] : by_place) {
    std::array<std::vector<Link>, 3> across;
    add_ring(ranks, true, across);
    rounds.insert(rounds.end(), across.begin(), across.end());
  }
  std::erase_if(rounds, [](const std::vector<Link>& round) { return round.empty(); });
  return rounds;
}

}  // namespace weightcast::cli
