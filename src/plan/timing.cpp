#include "plan/timing.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/text.hpp"
#include "plan/rails.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

/// One direction of a NIC, or of a GPU's NVLink.
struct Channel {
  double free = 0;  ///< when it has carried all that it was given
};

struct Duplex {
  Channel out;
  Channel in;
};

/// A bucket on its way along a chain.
struct Relayed {
  const BucketContents* contents;
  int from;
  std::span<const int> ahead;  ///< the receivers that it has yet to reach
};

class Simulator {
 public:
  Simulator(const Roster& roster, Transport transport, const Network& network, int ranks_per_node)
      : rails_(roster),
        network_(network),
        on_nccl_(transport == Transport::nccl),
        ranks_(roster.size()),
        nics_(std::ranges::max(roster.nodes()) + 1, std::vector<Duplex>(network.nics)) {
    timing_.nics.assign(nics_.size(), std::vector<Forecast::Nic>(network.nics));
    for (int rank = 0; rank < roster.size(); ++rank) {
      ranks_[rank].nic = std::int64_t{rails_.gpu_of(rank)} * network.nics / ranks_per_node;
    }
  }

  /// Moves each of the buckets one hop. A hop starts once both its ends have finished their
  /// earlier rounds. The hops of a round that share a channel end together, when it has carried
  /// them all.
  void relay_round(const std::vector<Relayed>& buckets) {
    starts_.clear();
    for (const Relayed& bucket : buckets) {
      const double ready = std::max(ranks_[bucket.from].done, ranks_[bucket.ahead.front()].done);
      starts_.emplace_back(ready + network_.round_cost.count(), &bucket);
    }
    std::ranges::sort(starts_, {}, &Start::first);
    for (const auto& [start, bucket] : starts_) {
      const auto bytes = static_cast<double>(bucket->contents->bytes);
      for_each_channel(*bucket, [&, from = start](Channel& channel, double rate) {
        channel.free = std::max(channel.free, from) + (bytes / rate);
      });
    }
    for (const Relayed& bucket : buckets) {
      double end = 0;
      for_each_channel(bucket,
                       [&](const Channel& it, double /*rate*/) { end = std::max(end, it.free); });
      for (const int rank : {bucket.from, bucket.ahead.front()}) {
        ranks_[rank].done = std::max(ranks_[rank].done, end);
      }
      timing_.seconds = std::max(timing_.seconds, end);
      count_payload(bucket.from, bucket.ahead.front(), bucket.contents->payload);
    }
  }

  /// All ranks take part in each broadcast, so broadcasts go in turn, at the rate of the narrowest
  /// link. NCCL's rings use the NICs that every node has a rank beside, and other transports one.
  void broadcast(const Plan& plan) {
    std::vector<std::int64_t> from_node(nics_.size());
    std::vector<bool> is_used(plan.rounds);
    double bytes = 0;
    for (const Bucket& bucket : plan.buckets) {
      if (plan.routes[bucket.route].kind == Route::Kind::broadcast) {
        from_node[rails_.node_of(bucket.source)] += plan.contents[bucket.contents].payload;
        bytes += static_cast<double>(plan.contents[bucket.contents].bytes);
        is_used[bucket.round] = true;
      }
    }
    double rate = nics_.size() < ranks_.size() ? network_.nvlink_bytes_per_second : HUGE_VAL;
    if (nics_.size() > 1) {
      const std::int64_t rings = on_nccl_ ? count_common_nics() : 1;
      rate = std::min(rate, static_cast<double>(rings) * network_.nic_bytes_per_second);
      const std::int64_t total = std::reduce(from_node.begin(), from_node.end());
      for (std::size_t node = 0; node < nics_.size(); ++node) {
        for (std::int64_t ring = 0; ring < rings; ++ring) {
          timing_.nics[node][ring].bytes_sent += (from_node[node] + ring) / rings;
          timing_.nics[node][ring].bytes_received += (total - from_node[node] + ring) / rings;
        }
      }
    }
    const auto rounds = static_cast<double>(std::count(is_used.begin(), is_used.end(), true));
    timing_.seconds += (bytes / rate) + (rounds * network_.round_cost.count());
  }

  [[nodiscard]] Timing take() && { return std::move(timing_); }

 private:
  struct Rank {
    std::int64_t nic = 0;  ///< on its node
    Duplex nvlink;
    double done = 0;  ///< when its latest round ends
  };
  using Start = std::pair<double, const Relayed*>;

  [[nodiscard]] std::int64_t count_common_nics() const {
    std::int64_t common = network_.nics;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      common = std::min(common, ranks_[rails_.ranks_on(rails_.node_of(rank)).back()].nic + 1);
    }
    return common;
  }

  /// The rank through whose NIC a send to another node leaves.
  [[nodiscard]] int exit_of(int from, int to) const {
    return on_nccl_ && network_.pxn ? rails_.proxy(from, to) : from;
  }

  /// Calls `action` with each channel of the bucket's next hop, and its rate.
  template <typename Action>
  void for_each_channel(const Relayed& bucket, const Action& action) {
    const int from = bucket.from;
    const int to = bucket.ahead.front();
    const bool crosses = rails_.node_of(from) != rails_.node_of(to);
    const int next = crosses ? exit_of(from, to) : to;
    if (!crosses || ranks_[next].nic != ranks_[from].nic) {
      action(ranks_[from].nvlink.out, network_.nvlink_bytes_per_second);
      action(ranks_[next].nvlink.in, network_.nvlink_bytes_per_second);
    }
    if (crosses) {
      action(nics_[rails_.node_of(from)][ranks_[next].nic].out, network_.nic_bytes_per_second);
      action(nics_[rails_.node_of(to)][ranks_[to].nic].in, network_.nic_bytes_per_second);
    }
  }

  void count_payload(int from, int to, std::int64_t bytes) {
    if (rails_.node_of(from) != rails_.node_of(to)) {
      timing_.nics[rails_.node_of(from)][ranks_[exit_of(from, to)].nic].bytes_sent += bytes;
      timing_.nics[rails_.node_of(to)][ranks_[to].nic].bytes_received += bytes;
    }
  }

  Rails rails_;
  Network network_;
  bool on_nccl_;
  std::vector<Rank> ranks_;
  std::vector<std::vector<Duplex>> nics_;  // of each node
  std::vector<Start> starts_;
  Timing timing_;
};

}  // namespace

void check_network(const Network& network, int ranks_per_node) {
  if (network.nics < 1) {
    throw UsageError(text("a node cannot have ", network.nics, " NICs; give 1 or more"));
  }
  if (network.nics > ranks_per_node) {
    throw UsageError(
        text("a node's ", network.nics, " NICs are more than its ", ranks_per_node,
             " ranks; count the NICs of one rank as one, with the sum of their rates"));
  }
  for (const auto& [name, rate] : {std::pair("a NIC", network.nic_bytes_per_second),
                                   std::pair("NVLink", network.nvlink_bytes_per_second)}) {
    if (!std::isfinite(rate) || rate <= 0) {
      throw UsageError(
          text(name, " cannot carry ", rate, " bytes a second; give a finite rate above 0"));
    }
  }
  if (const double cost = network.round_cost.count(); !std::isfinite(cost) || cost < 0) {
    throw UsageError(text("a round cannot cost ", cost, " s; give a finite time of 0 or more"));
  }
}

Timing predict_timing(const Roster& roster, const Plan& plan, Transport transport,
                      const Network& network, int ranks_per_node) {
  std::vector<const Bucket*> waiting;
  for (const Bucket& bucket : plan.buckets) {
    if (plan.routes[bucket.route].kind == Route::Kind::relay) {
      waiting.push_back(&bucket);
    }
  }
  std::ranges::stable_sort(waiting, {}, &Bucket::round);

  Simulator simulator(roster, transport, network, ranks_per_node);
  std::vector<Relayed> moving;
  auto next = waiting.begin();
  for (Index round = 0; round < plan.rounds; ++round) {
    for (; next != waiting.end() && (*next)->round == round; ++next) {
      const Bucket& bucket = **next;
      moving.push_back(
          {&plan.contents[bucket.contents], bucket.source, plan.routes[bucket.route].receivers});
    }
    simulator.relay_round(moving);
    for (Relayed& bucket : moving) {
      bucket = {bucket.contents, bucket.ahead.front(), bucket.ahead.subspan(1)};
    }
    std::erase_if(moving, [](const Relayed& bucket) { return bucket.ahead.empty(); });
  }
  simulator.broadcast(plan);  // a plan has relays or broadcasts, never both
  return std::move(simulator).take();
}

}  // namespace weightcast::plan
