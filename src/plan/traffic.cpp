#include "plan/traffic.hpp"

#include <algorithm>

#include "plan/unavoidable.hpp"

namespace weightcast::plan {
namespace {

/// Totals over buckets that pass through the same ranks.
struct BucketTotals {
  std::int64_t payload = 0;
  std::int64_t buckets = 0;
  std::int64_t largest = 0;

  void add(const BucketTotals& more) {
    payload += more.payload;
    buckets += more.buckets;
    largest = std::max(largest, more.largest);
  }
};

class TrafficCounter {
 public:
  TrafficCounter(const std::vector<int>& nodes, Forecast& forecast)
      : nodes_(nodes), forecast_(forecast) {}

  void hop(int from, int to, std::int64_t bytes) {
    forecast_.ranks[from].bytes_sent += bytes;
    forecast_.ranks[to].bytes_received += bytes;
    if (nodes_[from] != nodes_[to]) {
      forecast_.nodes[nodes_[from]].bytes_sent += bytes;
      forecast_.nodes[nodes_[to]].bytes_received += bytes;
    }
  }

  /// `by_root[rank]` is all that a rank broadcasts, and `total` their sum.
  void broadcasts(const std::vector<std::int64_t>& by_root, std::int64_t total) {
    std::vector<std::int64_t> by_node(forecast_.nodes.size());
    for (std::size_t rank = 0; rank < by_root.size(); ++rank) {
      forecast_.ranks[rank].bytes_sent += by_root[rank];
      forecast_.ranks[rank].bytes_received += total - by_root[rank];
      by_node[nodes_[rank]] += by_root[rank];
    }
    for (std::size_t node = 0; by_node.size() > 1 && node < by_node.size(); ++node) {
      forecast_.nodes[node].bytes_sent += by_node[node];
      forecast_.nodes[node].bytes_received += total - by_node[node];
    }
  }

 private:
  const std::vector<int>& nodes_;
  Forecast& forecast_;
};

}  // namespace

Forecast count_traffic(const Roster& roster, const Plan& plan, int ring_slots) {
  const std::vector<int>& nodes = roster.nodes();
  Forecast forecast{.ranks = std::vector<Forecast::Rank>(nodes.size()),
                    .nodes = std::vector<Forecast::Node>(std::ranges::max(nodes) + 1),
                    .bucket_bytes = plan.bucket_bytes,
                    .buckets = static_cast<std::int64_t>(plan.buckets.size()),
                    .rounds = plan.rounds,
                    .waves = plan.waves};
  for (std::size_t node = 0; const std::int64_t bytes : count_unavoidable(roster)) {
    forecast.nodes[node++].unavoidable_bytes = bytes;
  }
  TrafficCounter counter(nodes, forecast);

  std::vector<BucketTotals> ops(nodes.size());
  std::vector<BucketTotals> relayed(plan.routes.size());
  std::vector<std::int64_t> by_root(nodes.size());
  BucketTotals broadcast;
  for (const Bucket& bucket : plan.buckets) {
    const Route& route = plan.routes[bucket.route];
    const BucketTotals one{plan.contents[bucket.contents].payload, 1,
                           plan.contents[bucket.contents].bytes};
    if (plan.contents[bucket.contents].patchable) {
      forecast.ranks[bucket.source].delta_bytes += plan.contents[bucket.contents].bytes;
    }
    if (route.kind == Route::Kind::broadcast) {
      broadcast.add(one);
      by_root[bucket.source] += one.payload;
      continue;
    }
    ops[bucket.source].add(one);
    if (route.kind == Route::Kind::relay) {
      counter.hop(bucket.source, route.receivers.front(), one.payload);
      relayed[bucket.route].add(one);
    }
  }
  counter.broadcasts(by_root, broadcast.payload);
  for (std::size_t route = 0; route < plan.routes.size(); ++route) {
    const std::vector<int>& chain = plan.routes[route].receivers;
    for (std::size_t at = 0; at < chain.size(); ++at) {
      ops[chain[at]].add(relayed[route]);
      if (at > 0) {
        counter.hop(chain[at - 1], chain[at], relayed[route].payload);
      }
    }
  }

  for (std::size_t rank = 0; rank < nodes.size(); ++rank) {
    ops[rank].add(broadcast);
    forecast.ranks[rank].ring_bytes =
        std::min<std::int64_t>(ops[rank].buckets, ring_slots) * ops[rank].largest;
  }
  for (std::size_t group = 0; group < roster.groups().size(); ++group) {
    for (const int rank : roster.groups()[group].ranks) {
      forecast.ranks[rank].open_bytes += plan.open_bytes[group];
    }
  }
  return forecast;
}

}  // namespace weightcast::plan
