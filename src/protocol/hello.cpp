#include "protocol/hello.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <iomanip>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::protocol {
namespace {

std::optional<std::string> find_rank_without_nccl(const std::vector<Hello>& hellos) {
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

/// For each rank, the first in its place, with trainers before the others. A rank with no place is
/// by itself.
std::vector<int> find_firsts(const std::vector<Hello>& hellos,
                             const std::function<std::string(const Hello&)>& place_of) {
  std::vector<int> firsts(hellos.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  std::vector<int> trainers_first = firsts;
  std::ranges::stable_partition(trainers_first, [&](int rank) { return hellos[rank].is_trainer; });
  std::map<std::string, int> first_in;
  for (const int rank : trainers_first) {
    if (const std::string place = place_of(hellos[rank]); !place.empty()) {
      firsts[rank] = first_in.emplace(place, rank).first->second;
    }
  }
  return firsts;
}

/// Why the first rank on some GPU cannot feed the others there, if it cannot.
std::optional<std::string> find_unfed_rank(const std::vector<Hello>& hellos,
                                           const Options& options) {
  const std::vector<int> firsts = find_firsts(hellos, &Hello::gpu);
  for (int rank = 0; rank < std::ssize(hellos); ++rank) {
    const auto both = [&](const char* fact) {
      return text("ranks ", firsts[rank], " and ", rank, " share ", hellos[rank].gpu, fact);
    };
    if (firsts[rank] == rank) {
      continue;
    }
    if (!options.share_rings) {
      return both(", and share_rings is off");
    }
    if (hellos[rank].is_trainer) {
      return both(", and both are trainers");
    }
    if (hellos[rank].memory_domain != hellos[firsts[rank]].memory_domain) {
      return both(", but not their user and PID namespace");
    }
  }
  return std::nullopt;
}

/// Compares each of `ranks` with the first of them.
void check_alike(const std::vector<Hello>& hellos, const std::set<int>& ranks,
                 std::vector<std::string> Hello::* words, const char* remedy) {
  const std::vector<std::string>& expected = hellos[*ranks.begin()].*words;
  for (const int rank : ranks) {
    const auto [ours, theirs] = std::ranges::mismatch(expected, hellos[rank].*words);
    if (ours != expected.end() && theirs != (hellos[rank].*words).end()) {
      throw PlanError(text("rank ", *ranks.begin(), " has ", *ours, " but rank ", rank, " has ",
                           *theirs, "; ", remedy));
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
  const auto all = std::views::iota(0, static_cast<int>(hellos.size()));
  check_alike(hellos, {all.begin(), all.end()}, &Hello::settings,
              "give every rank the same options");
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

std::optional<std::string> obstacle_to_nccl(const std::vector<Hello>& hellos,
                                            const Options& options) {
  const std::optional<std::string> obstacle = find_rank_without_nccl(hellos);
  return obstacle ? obstacle : find_unfed_rank(hellos, options);
}

Transport choose_transport(const std::vector<Hello>& hellos, const Options& options,
                           Transport own) {
  Transport chosen = options.transport;
  if (chosen == Transport::automatic) {
    chosen = obstacle_to_nccl(hellos, options) ? own : Transport::nccl;
  }
  if (chosen == own) {
    return own;
  }
  // Whoever asks for NCCL with several ranks on a GPU may have set it up for that.
  const std::optional<std::string> obstacle = chosen == Transport::nccl
                                                  ? find_rank_without_nccl(hellos)
                                                  : "this World was not launched with it";
  if (obstacle) {
    throw PlanError(text("the ", name_of(chosen), " transport was asked for, but ", *obstacle,
                         "; use ", name_of(own)));
  }
  const std::vector<int> on_wire = find_neighbourhoods(hellos, options, chosen);
  check_alike(hellos, {on_wire.begin(), on_wire.end()}, &Hello::nccl,
              "make them equal, or NCCL may hang while connecting");
  return chosen;
}

std::vector<int> find_neighbourhoods(const std::vector<Hello>& hellos, const Options& options,
                                     Transport transport) {
  if (transport == Transport::nccl && !find_unfed_rank(hellos, options)) {
    return find_firsts(hellos, &Hello::gpu);
  }
  // A collective reaches every rank anyway, and a kernel cannot read another's host memory.
  const bool shares = options.share_rings && options.schedule == Schedule::relay;
  return find_firsts(hellos, [&](const Hello& hello) {
    return shares && hello.gpu.empty() ? text(hello.host, ' ', hello.memory_domain) : "";
  });
}

}  // namespace weightcast::protocol
