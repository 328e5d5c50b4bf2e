#include "protocol/hello.hpp"

#include <algorithm>
#include <array>
#include <iomanip>
#include <map>
#include <numeric>
#include <ranges>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::protocol {
namespace {

/// Why NCCL cannot serve these ranks, if it cannot.
std::optional<std::string> obstacle_to_nccl(const std::vector<Hello>& hellos) {
  for (std::size_t rank = 0; rank < hellos.size(); ++rank) {
    if (hellos[rank].nccl.empty()) {
      return text("rank ", rank, " runs a weightcast that was built without NCCL");
    }
    if (hellos[rank].gpu.empty()) {
      return text("rank ", rank, " has no GPU");
    }
  }
  return std::nullopt;
}

/// Whether each GPU has a rank that can feed the others on it.
bool one_nccl_rank_serves_each_gpu(const std::vector<Hello>& hellos, const Options& options) {
  std::map<std::string, std::vector<const Hello*>> users;
  for (const Hello& hello : hellos) {
    users[hello.gpu].push_back(&hello);
  }
  return std::ranges::all_of(users | std::views::values, [&](const auto& ranks) {
    const auto is_near = [&](const Hello* it) {
      return it->memory_domain == ranks[0]->memory_domain;
    };
    return ranks.size() == 1 || (options.share_rings && std::ranges::all_of(ranks, is_near) &&
                                 std::ranges::count(ranks, true, &Hello::is_trainer) <= 1);
  });
}

void check_alike(const std::vector<Hello>& hellos, std::vector<std::string> Hello::* words,
                 const char* remedy) {
  for (std::size_t rank = 1; rank < hellos.size(); ++rank) {
    const auto [ours, theirs] = std::ranges::mismatch(hellos.front().*words, hellos[rank].*words);
    if (ours != (hellos.front().*words).end() && theirs != (hellos[rank].*words).end()) {
      throw PlanError(
          text("rank 0 has ", *ours, " but rank ", rank, " has ", *theirs, "; ", remedy));
    }
  }
}

}  // namespace

std::string_view name_of(Transport transport) {
  // In the enumeration's order.
  constexpr auto kNames = std::to_array<std::string_view>({"automatic", "mpi", "nccl", "torch"});
  return kNames.at(static_cast<std::size_t>(transport));
}

std::vector<std::string> describe_settings(const Options& options) {
  return {text("the ", options.schedule == Schedule::relay ? "relay" : "broadcast", " schedule"),
          text("the ", name_of(options.transport), " transport"),
          options.share_rings ? "shared rings" : "private rings",
          text("a bucket size of ", options.bucket_bytes, " bytes"),
          text("a ring of ", options.ring_slots, " slots"),
          text("at most ", options.max_open_bytes, " open bytes"),
          text("a timeout of ", std::setprecision(12), options.timeout.count(), " s")};
}

Team form_team(const std::vector<Hello>& hellos, Seconds timeout) {
  check_alike(hellos, &Hello::settings, "give every rank the same options");
  Team team{.engines = {}, .timeout = timeout};
  std::map<int, int> first_of_engine;
  for (const Hello& hello : hellos) {
    const int rank = team.size();
    team.trainers.push_back(hello.is_trainer);
    team.engines.push_back(hello.engine ? first_of_engine.emplace(*hello.engine, rank).first->second
                                        : rank);
  }

  const auto trainer = std::ranges::find_if(hellos, &Hello::is_trainer);
  if (trainer == hellos.end()) {
    throw PlanError("no rank is a trainer; give at least one Broadcaster a Trainer");
  }
  if (std::ranges::none_of(hellos, &Hello::is_rollout)) {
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

Transport choose_transport(const std::vector<Hello>& hellos, const Options& options,
                           Transport own) {
  std::optional<std::string> obstacle = obstacle_to_nccl(hellos);
  Transport chosen = options.transport;
  if (chosen == Transport::automatic) {
    chosen = !obstacle && one_nccl_rank_serves_each_gpu(hellos, options) ? Transport::nccl : own;
  }
  if (chosen == own) {
    return own;
  }
  if (chosen != Transport::nccl) {
    obstacle = "this World was not launched with it";
  }
  if (obstacle) {
    throw PlanError(text("the ", name_of(chosen), " transport was asked for, but ", *obstacle,
                         "; use ", name_of(own)));
  }
  check_alike(hellos, &Hello::nccl, "make them equal, or NCCL may hang while connecting");
  return chosen;
}

std::vector<int> find_neighbourhoods(const std::vector<Hello>& hellos, const Options& options,
                                     Transport transport) {
  std::vector<int> firsts(hellos.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  // A collective reaches every rank on the wire anyway.
  const bool shares = transport == Transport::nccl
                          ? one_nccl_rank_serves_each_gpu(hellos, options)
                          : options.share_rings && options.schedule == Schedule::relay;
  if (!shares) {
    return firsts;
  }
  std::vector<int> trainers_first = firsts;
  std::ranges::stable_partition(trainers_first, [&](int rank) { return hellos[rank].is_trainer; });
  std::map<std::string, int> first_in;
  for (const int rank : trainers_first) {
    const Hello& hello = hellos[rank];
    if (transport == Transport::nccl) {
      firsts[rank] = first_in.emplace(hello.gpu, rank).first->second;
    } else if (hello.gpu.empty()) {  // a kernel could not read another process's host memory
      firsts[rank] =
          first_in.emplace(text(hello.host, ' ', hello.memory_domain), rank).first->second;
    }
  }
  return firsts;
}

}  // namespace weightcast::protocol
