#include "membership/topology.hpp"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <map>
#include <numeric>
#include <sstream>

#include "base/limits.hpp"
#include "base/option_names.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::membership {
namespace {

std::size_t span_of(const Members& members) { return members.rbegin()->first + std::size_t{1}; }

std::optional<std::string> find_rank_without_nccl(const Members& members) {
  for (const auto& [rank, member] : members) {
    if (member.nccl.empty()) {
      return text("rank ", rank, " runs a weightcast that was built without NCCL");
    }
    if (member.gpu.empty()) {
      return text("rank ", rank, " has no GPU");
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_rank_without_ucx(const Members& members) {
  for (const auto& [rank, member] : members) {
    if (!member.ucx.obstacle.empty()) {
      return text("on rank ", rank, ", ", member.ucx.obstacle);
    }
    if (member.ucx.version.empty()) {
      return text("rank ", rank, " loads UCX only if it is asked for by name");
    }
  }
  return std::nullopt;
}

/// Returns, for each rank, the first rank that has the same place, counting trainers before other
/// ranks. A rank with no place is its own first.
std::vector<int> find_firsts(const Members& members,
                             const std::function<std::string(const Member&)>& place_of) {
  std::vector<int> firsts(span_of(members));
  std::iota(firsts.begin(), firsts.end(), 0);
  std::map<std::string, int> first_in;
  for (const bool trainers : {true, false}) {
    for (const auto& [rank, member] : members) {
      if (const std::string place = place_of(member);
          member.is_trainer() == trainers && !place.empty()) {
        firsts[rank] = first_in.emplace(place, rank).first->second;
      }
    }
  }
  return firsts;
}

/// Returns why the first rank on some GPU cannot share its ring with the others there, or nothing
/// if all can.
std::optional<std::string> find_unreachable_rank(const Members& members, const Options& options) {
  const std::vector<int> firsts = find_firsts(members, &Member::gpu);
  for (const auto& [rank, member] : members) {
    if (firsts[rank] == rank) {
      continue;
    }
    const std::string both = text("ranks ", firsts[rank], " and ", rank, " share ", member.gpu);
    if (!options.share_rings) {
      return both + ", and share_rings is off";
    }
    if (member.is_trainer()) {
      return both + ", and both are trainers";
    }
    if (member.memory_domain != members.at(firsts[rank]).memory_domain) {
      return both + ", but not their user and PID namespace";
    }
  }
  return std::nullopt;
}

void check_same(int first, const std::vector<std::string>& expected, int rank,
                const std::vector<std::string>& words, const char* remedy) {
  const auto [ours, theirs] = std::ranges::mismatch(expected, words);
  if (ours != expected.end() && theirs != words.end()) {
    throw PlanError(
        text("rank ", first, " has ", *ours, " but rank ", rank, " has ", *theirs, "; ", remedy));
  }
}

/// Compares each rank with the first.
void check_alike(const Members& members, std::vector<std::string> Member::* words,
                 const char* remedy) {
  for (const auto& [rank, member] : members) {
    check_same(members.begin()->first, members.begin()->second.*words, rank, member.*words, remedy);
  }
}

void check_addresses(const Members& members) {
  const auto local =
      std::ranges::find_if(members, [](const auto& it) { return it.second.address.is_local(); });
  for (const auto& [rank, member] : members) {
    if (local != members.end() && member.host != local->second.host) {
      throw UsageError(text(local->second.seat.name(), " is on ", local->second.host, " and ",
                            member.seat.name(), " is on ", member.host,
                            ", which cannot reach a loopback address there; when joining, give "
                            "every rank the `address` at which the others reach its host"));
    }
  }
}

void check_nccl_alike(const Members& members, const Options& options) {
  const std::vector<int> firsts = find_ring_groups(members, options, Transport::nccl);
  Members connected = members;
  std::erase_if(connected, [&](const auto& it) { return firsts[it.first] != it.first; });
  check_alike(connected, &Member::nccl, "make them equal, or NCCL may hang while connecting");
  std::map<std::string, Members> by_host;
  for (const auto& [rank, member] : connected) {
    by_host[member.host].emplace(rank, member);
  }
  for (const auto& [host, together] : by_host) {
    check_alike(together, &Member::nccl_on_host,
                "make them equal, since NCCL shares memory between the ranks of one host");
  }
}

/// Why the ranks cannot use a transport other than their World's own, if they cannot.
std::optional<std::string> find_obstacle_to(Transport transport, const Members& members) {
  switch (transport) {
    case Transport::nccl:
      // Whoever asks for NCCL with several ranks on a GPU may have set it up for that.
      return find_rank_without_nccl(members);
    case Transport::ucx:
      return find_rank_without_ucx(members);
    default:
      return "this World was not launched with it";
  }
}

/// Earlier releases keep a peer's GPU memory mapped after the connection has closed.
constexpr int kLeastDefaultUcxMinor = 22;

bool is_recent(const Setup::Ucx& ucx) {
  std::pair<int, int> release;
  char dot = 0;
  std::istringstream(ucx.version) >> release.first >> dot >> release.second;
  return release >= std::pair(1, kLeastDefaultUcxMinor);
}

}  // namespace

std::vector<std::string> describe_settings(const Options& options) {
  return {text("the ", name_of(options.mode), " mode"),
          options.checksums ? "checksums" : "no checksums",
          options.min_engines ? text("min_engines = ", *options.min_engines) : "no min_engines",
          text("the ", name_of(options.schedule), " schedule"),
          text("the ", name_of(options.transport), " transport"),
          options.share_rings ? "shared rings" : "private rings",
          options.delta ? "deltas" : "no deltas",
          options.bucket_bytes ? text("a bucket size of ", *options.bucket_bytes, " bytes")
                               : "an automatic bucket size",
          text("a ring of ", options.ring_slots, " slots"),
          text("at most ", options.max_open_bytes, " open bytes"),
          text("a timeout of ", std::setprecision(12), options.timeout.count(), " s")};
}

void check_settings(const std::vector<std::string>& expected, int rank,
                    const std::vector<std::string>& settings) {
  check_same(0, expected, rank, settings, "give every rank the same options");
}

std::vector<int> number_nodes(const Members& members) {
  std::map<std::string, int> numbers;
  std::vector<int> nodes(span_of(members));
  for (const auto& [rank, member] : members) {
    nodes[rank] = numbers.emplace(member.host, static_cast<int>(numbers.size())).first->second;
  }
  return nodes;
}

std::optional<std::string> obstacle_to_nccl(const Members& members, const Options& options) {
  if (std::optional<std::string> obstacle = find_rank_without_nccl(members)) {
    return obstacle;
  }
  if (options.mode == Mode::staged && options.transport != Transport::nccl) {
    return "a staged update overlaps generation, which NCCL does only if it is asked for by name";
  }
  return find_unreachable_rank(members, options);
}

bool should_load_ucx(const Member& member, const Options& options, Transport own,
                     Transport chosen) {
  const Transport known = chosen == Transport::automatic ? options.transport : chosen;
  if (known != Transport::automatic) {
    return known == Transport::ucx;
  }
  if (own == Transport::torch && member.address.port == 0) {
    return false;  // the user has named a backend of torch.distributed
  }
  return !member.gpu.empty() && options.mode == Mode::staged;
}

std::optional<std::string> obstacle_to_ucx(const Members& members) {
  if (std::optional<std::string> obstacle = find_rank_without_ucx(members)) {
    return obstacle;
  }
  // CUDA IPC needs shared memory for its messages, which containers may not have in common.
  const Member& first = members.begin()->second;
  const bool is_one_host = std::ranges::all_of(members, [&](const auto& it) {
    return it.second.host == first.host && it.second.memory_domain == first.memory_domain;
  });
  for (const auto& [rank, member] : members) {
    if (member.gpu.empty() || !member.ucx.has_cuda) {
      return text("rank ", rank, " has no GPU that its UCX can use");
    }
    if (!is_recent(member.ucx)) {
      return text("rank ", rank, " has UCX ", member.ucx.version, ", and the default needs 1.",
                  kLeastDefaultUcxMinor);
    }
    if (!member.ucx.has_rdma && !(is_one_host && member.ucx.has_cuda_ipc)) {
      return text("UCX finds no ", is_one_host ? "link between GPUs" : "RDMA device", " on rank ",
                  rank);
    }
  }
  return std::nullopt;
}

Transport choose_transport(const Members& members, const Options& options, Transport own) {
  Transport chosen = options.transport;
  if (chosen == Transport::automatic && !obstacle_to_nccl(members, options)) {
    chosen = Transport::nccl;
  } else if (chosen == Transport::automatic) {
    chosen = obstacle_to_ucx(members) ? own : Transport::ucx;
  }
  if (chosen == own) {
    check_addresses(members);
    return own;
  }
  if (const std::optional<std::string> obstacle = find_obstacle_to(chosen, members)) {
    throw PlanError(text("the ", name_of(chosen), " transport was asked for, but ", *obstacle,
                         "; use ", name_of(own)));
  }
  if (chosen == Transport::nccl) {
    check_nccl_alike(members, options);
  }
  return chosen;
}

int choose_nccl_channels(const Members& members, const std::vector<int>& connected) {
  std::map<std::string, int> ranks_on;
  for (const int rank : connected) {
    ++ranks_on[members.at(rank).host];
  }
  const auto allows_all = [&](int rank) {
    const Member& member = members.at(rank);
    return ranks_on[member.host] == 1 ||
           member.switch_links * kNcclChannelsOverPcie >= kNcclChannelsPerNetPeer;
  };
  return std::ranges::all_of(connected, allows_all) ? kNcclChannelsPerNetPeer
                                                    : kNcclChannelsOverPcie;
}

bool has_rings_on_gpus(const Members& members, Transport transport) {
  const auto can = [](const auto& it) { return !it.second.gpu.empty() && it.second.ucx.has_cuda; };
  return transport == Transport::nccl ||
         (transport == Transport::ucx && std::ranges::all_of(members, can));
}

std::vector<int> find_ring_groups(const Members& members, const Options& options,
                                  Transport transport) {
  if (has_rings_on_gpus(members, transport) && !find_unreachable_rank(members, options)) {
    return find_firsts(members, &Member::gpu);
  }
  // A collective reaches every rank anyway, and a kernel cannot read another's host memory.
  const bool shares = options.share_rings && options.schedule == Schedule::relay;
  return find_firsts(members, [&](const Member& member) {
    return shares && member.gpu.empty() ? text(member.host, ' ', member.memory_domain) : "";
  });
}

}  // namespace weightcast::membership
