#include "commit/hello.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <iomanip>
#include <map>
#include <numeric>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::commit {
namespace {

std::size_t span_of(const Hellos& hellos) { return hellos.rbegin()->first + std::size_t{1}; }

std::optional<std::string> find_rank_without_nccl(const Hellos& hellos) {
  for (const auto& [rank, hello] : hellos) {
    if (hello.nccl.empty()) {
      return text("rank ", rank, " runs a weightcast that was built without NCCL");
    }
    if (hello.gpu.empty()) {
      return text("rank ", rank, " has no GPU");
    }
  }
  return std::nullopt;
}

/// For each rank, the first in its place, with trainers before the others. A rank with no place is
/// by itself.
std::vector<int> find_firsts(const Hellos& hellos,
                             const std::function<std::string(const Hello&)>& place_of) {
  std::vector<int> firsts(span_of(hellos));
  std::iota(firsts.begin(), firsts.end(), 0);
  std::map<std::string, int> first_in;
  for (const bool trainers : {true, false}) {
    for (const auto& [rank, hello] : hellos) {
      if (const std::string place = place_of(hello);
          hello.is_trainer == trainers && !place.empty()) {
        firsts[rank] = first_in.emplace(place, rank).first->second;
      }
    }
  }
  return firsts;
}

/// Why the first rank on some GPU cannot feed the others there, if it cannot.
std::optional<std::string> find_unfed_rank(const Hellos& hellos, const Options& options) {
  const std::vector<int> firsts = find_firsts(hellos, &Hello::gpu);
  for (const auto& [rank, hello] : hellos) {
    if (firsts[rank] == rank) {
      continue;
    }
    const std::string both = text("ranks ", firsts[rank], " and ", rank, " share ", hello.gpu);
    if (!options.share_rings) {
      return both + ", and share_rings is off";
    }
    if (hello.is_trainer) {
      return both + ", and both are trainers";
    }
    if (hello.memory_domain != hellos.at(firsts[rank]).memory_domain) {
      return both + ", but not their user and PID namespace";
    }
  }
  return std::nullopt;
}

/// Compares each rank with the first.
void check_alike(const Hellos& hellos, std::vector<std::string> Hello::* words,
                 const char* remedy) {
  const std::vector<std::string>& expected = hellos.begin()->second.*words;
  for (const auto& [rank, hello] : hellos) {
    const auto [ours, theirs] = std::ranges::mismatch(expected, hello.*words);
    if (ours != expected.end() && theirs != (hello.*words).end()) {
      throw PlanError(text("rank ", hellos.begin()->first, " has ", *ours, " but rank ", rank,
                           " has ", *theirs, "; ", remedy));
    }
  }
}

}  // namespace

std::string_view name_of(Transport transport) {
  // In the enumeration's order.
  constexpr auto kNames = std::to_array<std::string_view>({"auto", "mpi", "nccl", "torch"});
  return kNames.at(static_cast<std::size_t>(transport));
}

std::vector<std::string> describe_settings(const Options& options) {
  return {text("the ", options.mode == Mode::staged ? "staged" : "in-place", " mode"),
          options.checksums ? "checksums" : "no checksums",
          options.min_engines ? text("min_engines = ", *options.min_engines) : "no min_engines",
          text("the ", options.schedule == Schedule::relay ? "relay" : "broadcast", " schedule"),
          text("the ", name_of(options.transport), " transport"),
          options.share_rings ? "shared rings" : "private rings",
          options.delta ? "deltas" : "no deltas",
          options.bucket_bytes ? text("a bucket size of ", *options.bucket_bytes, " bytes")
                               : "an automatic bucket size",
          text("a ring of ", options.ring_slots, " slots"),
          text("at most ", options.max_open_bytes, " open bytes"),
          text("a timeout of ", std::setprecision(12), options.timeout.count(), " s")};
}

void check_settings(const Hellos& hellos) {
  check_alike(hellos, &Hello::settings, "give every rank the same options");
}

Team form_team(const Hellos& hellos) {
  Team team;
  std::map<int, int> first_of_engine;
  for (const auto& [rank, hello] : hellos) {
    Mate& mate = team.mates[rank] = {.host = hello.host, .is_trainer = hello.is_trainer};
    if (hello.is_rollout) {
      mate.engine =
          hello.engine ? first_of_engine.emplace(*hello.engine, rank).first->second : rank;
      mate.engine_number = hello.engine;
    }
  }
  return team;
}

Rules form_rules(const Hellos& hellos, const Options& options) {
  const auto trainer =
      std::ranges::find_if(hellos, [](const auto& it) { return it.second.is_trainer; });
  if (trainer == hellos.end()) {
    throw PlanError("no rank is a trainer; give at least one Broadcaster a Trainer");
  }
  const int engines = form_team(hellos).count_engines();
  if (engines == 0) {
    throw PlanError("no rank is in an engine; give at least one Broadcaster a Rollout");
  }
  if (engines < options.min_engines) {
    throw PlanError(text("min_engines is ", options.min_engines.value_or(0),
                         ", but the job starts with only ", engines, "; lower it"));
  }
  return {trainer->second.nonce, trainer->first, options.timeout, options.mode,
          options.min_engines};
}

std::vector<int> number_nodes(const Hellos& hellos) {
  std::map<std::string, int> numbers;
  std::vector<int> nodes(span_of(hellos));
  for (const auto& [rank, hello] : hellos) {
    nodes[rank] = numbers.emplace(hello.host, static_cast<int>(numbers.size())).first->second;
  }
  return nodes;
}

std::optional<std::string> obstacle_to_nccl(const Hellos& hellos, const Options& options) {
  if (std::optional<std::string> obstacle = find_rank_without_nccl(hellos)) {
    return obstacle;
  }
  if (options.mode == Mode::staged && options.transport != Transport::nccl) {
    return "a staged update overlaps generation, which NCCL does only if it is asked for by name";
  }
  return find_unfed_rank(hellos, options);
}

Transport choose_transport(const Hellos& hellos, const Options& options, Transport own) {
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
  const std::vector<int> firsts = find_ring_groups(hellos, options, chosen);
  Hellos on_wire = hellos;
  std::erase_if(on_wire, [&](const auto& it) { return firsts[it.first] != it.first; });
  check_alike(on_wire, &Hello::nccl, "make them equal, or NCCL may hang while connecting");
  std::map<std::string, Hellos> by_host;
  for (const auto& [rank, hello] : on_wire) {
    by_host[hello.host].emplace(rank, hello);
  }
  for (const auto& [host, together] : by_host) {
    check_alike(together, &Hello::nccl_on_host,
                "make them equal, since NCCL shares memory between the ranks of one host");
  }
  return chosen;
}

int choose_nccl_channels(const Hellos& hellos, const std::vector<int>& on_wire) {
  std::map<std::string, int> ranks_on;
  for (const int rank : on_wire) {
    ++ranks_on[hellos.at(rank).host];
  }
  const auto allows_all = [&](int rank) {
    const Hello& hello = hellos.at(rank);
    return ranks_on[hello.host] == 1 ||
           hello.switch_links * kNcclChannelsOverPcie >= kNcclChannelsPerNetPeer;
  };
  return std::ranges::all_of(on_wire, allows_all) ? kNcclChannelsPerNetPeer : kNcclChannelsOverPcie;
}

std::vector<int> find_ring_groups(const Hellos& hellos, const Options& options,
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

}  // namespace weightcast::commit
