#include "protocol/hello.hpp"

#include <algorithm>
#include <array>
#include <iomanip>
#include <map>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::protocol {
namespace {

/// Why NCCL cannot serve these ranks, if it cannot.
std::optional<std::string> obstacle_to_nccl(const std::vector<Hello>& hellos) {
  for (std::size_t rank = 0; rank < hellos.size(); ++rank) {
    if (!hellos[rank].has_nccl) {
      return text("rank ", rank, " runs a weightcast that was built without NCCL");
    }
    if (hellos[rank].gpu.empty()) {
      return text("rank ", rank, " has no GPU");
    }
  }
  return std::nullopt;
}

bool share_a_gpu(const std::vector<Hello>& hellos) {
  std::map<std::string, int> users;
  return std::ranges::any_of(hellos, [&](const Hello& hello) { return ++users[hello.gpu] > 1; });
}

}  // namespace

std::vector<std::string> describe_settings(const Options& options) {
  constexpr std::array kTransports{"automatic", "mpi", "nccl"};  // in the enumeration's order
  const char* transport = kTransports.at(static_cast<std::size_t>(options.transport));
  return {text("the ", options.schedule == Schedule::relay ? "relay" : "broadcast", " schedule"),
          text("the ", transport, " transport"),
          text("a bucket size of ", options.bucket_bytes, " bytes"),
          text("a ring of ", options.ring_slots, " slots"),
          text("at most ", options.max_open_bytes, " open bytes"),
          text("a timeout of ", std::setprecision(12), options.timeout.count(), " s")};
}

Team form_team(const std::vector<Hello>& hellos, Seconds timeout) {
  Team team{.engines = {}, .timeout = timeout};
  std::map<int, int> first_of_engine;
  for (const Hello& hello : hellos) {
    const int rank = team.size();
    const auto [ours, theirs] = std::ranges::mismatch(hellos.front().settings, hello.settings);
    if (ours != hellos.front().settings.end() && theirs != hello.settings.end()) {
      throw PlanError(text("rank 0 has ", *ours, " but rank ", rank, " has ", *theirs,
                           "; give every rank the same options"));
    }
    team.engines.push_back(hello.engine ? first_of_engine.emplace(*hello.engine, rank).first->second
                                        : rank);
  }

  const auto trainer = std::ranges::find_if(hellos, [](const Hello& it) { return !!it.trainer; });
  if (trainer == hellos.end()) {
    throw PlanError("no rank is a trainer; give at least one Broadcaster a Trainer");
  }
  if (std::ranges::none_of(hellos, [](const Hello& it) { return !!it.rollout; })) {
    throw PlanError("no rank is in an engine; give at least one Broadcaster a Rollout");
  }
  team.coordinator = static_cast<int>(trainer - hellos.begin());
  return team;
}

std::vector<int> number_nodes(const std::vector<Hello>& hellos) {
  std::map<std::string, int> numbers;
  std::vector<int> nodes;
  nodes.reserve(hellos.size());
  for (const Hello& hello : hellos) {
    nodes.push_back(numbers.emplace(hello.host, static_cast<int>(numbers.size())).first->second);
  }
  return nodes;
}

Transport choose_transport(const std::vector<Hello>& hellos, Transport asked) {
  const std::optional<std::string> obstacle = obstacle_to_nccl(hellos);
  if (asked == Transport::nccl && obstacle) {
    throw PlanError(text("the nccl transport was asked for, but ", *obstacle, "; use mpi"));
  }
  if (asked != Transport::automatic) {
    return asked;
  }
  return obstacle || share_a_gpu(hellos) ? Transport::mpi : Transport::nccl;
}

}  // namespace weightcast::protocol
