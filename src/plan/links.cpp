#include "plan/links.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <utility>

#include "base/limits.hpp"

namespace weightcast::plan {
namespace {

// NCCL's buffers for one channel, at its default sizes, as of its release 2.28.9.
/// Within a node, each peer has these to itself (transport/p2p.cc).
constexpr std::int64_t kNcclReceiveBytes = std::int64_t{10} << 20;
constexpr std::int64_t kNcclSendBytes = std::int64_t{2} << 20;
/// All peers on other nodes share this, once for each direction (transport/net.cc).
constexpr std::int64_t kNcclSharedNetBytes = std::int64_t{2} << 20;

std::int64_t count_connected_on(const Roster& roster, int node) {
  std::set<int> ranks;
  for (const Roster::Group& group : roster.groups()) {
    std::ranges::copy_if(group.ranks, std::inserter(ranks, ranks.end()), [&](int rank) {
      return roster.nodes()[rank] == node && roster.sharing().uses_transport(rank);
    });
  }
  return std::ssize(ranks);
}

}  // namespace

std::vector<Links> find_links(const Roster& roster, const Plan& plan) {
  std::vector<Links> links(roster.nodes().size());
  const auto join = [&](int from, int to) {
    links[from].insert({Link::Kind::send, to});
    links[to].insert({Link::Kind::receive, from});
  };
  std::set<int> roots;
  std::vector<bool> is_joined(plan.routes.size());
  for (const Bucket& bucket : plan.buckets) {
    const Route& route = plan.routes[bucket.route];
    if (route.kind == Route::Kind::broadcast) {
      roots.insert(bucket.source);
    } else if (route.kind == Route::Kind::relay) {
      join(bucket.source, route.receivers.front());
      for (std::size_t at = 1; !is_joined[bucket.route] && at < route.receivers.size(); ++at) {
        join(route.receivers[at - 1], route.receivers[at]);
      }
      is_joined[bucket.route] = true;
    }
  }
  for (const int root : roots | std::views::take(2)) {
    for (int rank = 0; rank < std::ssize(links); ++rank) {
      if (roster.sharing().uses_transport(rank)) {
        links[rank].insert({Link::Kind::broadcast, root});
      }
    }
  }
  return links;
}

std::vector<std::vector<Link>> handshake_rounds(const Links& links, int rank, std::size_t largest) {
  // Both ends of a link have the same XOR of their ranks, and no two of a rank's peers do.
  const auto peers_per_round = static_cast<int>(largest / 2);
  std::map<int, std::vector<Link>> numbered;
  for (const Link& link : links) {
    const int number =
        link.kind == Link::Kind::broadcast ? -1 : (rank ^ link.peer) / peers_per_round;
    numbered[number].push_back(link);
  }
  std::vector<std::vector<Link>> rounds;
  rounds.reserve(numbered.size());
  for (auto& [number, round] : numbered) {
    rounds.push_back(std::move(round));
  }
  return rounds;
}

std::int64_t count_nccl_bytes(const Roster& roster, const Links& links, int rank) {
  const std::vector<int>& nodes = roster.nodes();
  const bool is_one_node = std::ranges::count(nodes, nodes[rank]) == std::ssize(nodes);
  // NCCL gives every peer as many channels as the one that has the fewest.
  const std::int64_t channels = is_one_node ? kMostNcclChannels : kNcclChannelsPerNetPeer;
  std::int64_t bytes = 0;
  std::map<Link::Kind, std::int64_t> shared;
  for (const auto [kind, peer] : links) {
    if (kind == Link::Kind::broadcast) {
      // A ring's link to another node has buffers of its own, which are as large at both ends.
      shared[kind] = kNcclReceiveBytes + (is_one_node ? kNcclSendBytes : kNcclReceiveBytes);
    } else if (nodes[peer] != nodes[rank]) {
      shared[kind] = kNcclSharedNetBytes;
    } else {
      bytes += channels * (kind == Link::Kind::send ? kNcclSendBytes : kNcclReceiveBytes);
    }
  }
  if (!is_one_node && roster.sharing().uses_transport(rank)) {
    // Under PXN any rank of the node may send through this one's NIC, from a buffer on this GPU.
    shared[Link::Kind::send] = kNcclSharedNetBytes * count_connected_on(roster, nodes[rank]);
  }
  for (const auto& [kind, each] : shared) {
    bytes += kMostNcclChannels * each;
  }
  return bytes;
}

}  // namespace weightcast::plan
