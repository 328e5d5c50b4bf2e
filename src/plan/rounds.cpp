// Puts every bucket in the earliest round that has room for it all along its route.
#include <algorithm>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

/// Counts the buckets that one rank sends, or receives, in each round.
class Port {
 public:
  [[nodiscard]] Index first_free(Index round, std::uint8_t capacity) const {
    while (round < booked_.size() && booked_[round] == capacity) {
      ++round;
    }
    return round;
  }
  void book(Index round) {
    booked_.resize(std::max<std::size_t>(booked_.size(), round + std::size_t{1}));
    ++booked_[round];
  }

 private:
  std::vector<std::uint8_t> booked_;
};

class Timetable {
 public:
  // A rank holds what it sends in a round and what it receives, so one round needs twice the
  // capacity in slots. The other half of the ring is for packing ahead and unpacking behind.
  Timetable(const Roster& roster, int ring_slots, Plan& plan)
      : nodes_(roster.nodes()),
        plan_(plan),
        capacity_(static_cast<std::uint8_t>(std::max(1, ring_slots / 4))),
        ranks_(nodes_.size()),
        node_bytes_(nodes_.size()),
        latest_round_(plan.routes.size()) {}

  /// From now on, buckets reach a rank after all that earlier waves opened there. Streams are
  /// read between waves, with the wire at rest, so then no round belongs to two.
  void begin_wave() {
    earliest_round_ = plan_.stream_ends.empty() ? 0 : plan_.rounds;
    for (Rank& rank : ranks_) {
      rank.wave_begins = rank.wave_ends;
    }
  }

  void place(const Flow& flow, Index load) {
    const Route& route = plan_.routes[flow.route];
    const int source = choose_source(route, plan_.loads[load].bytes);
    const bool opens_memory = flow.wave > 0;

    Index round = std::max(earliest_round_, latest_round_[flow.route]);
    const auto for_each_opener = [&](const auto& action) {
      for (std::size_t at = 0; opens_memory && at < route.receivers.size(); ++at) {
        action(ranks_[route.receivers[at]], route.lag(at));
      }
      for (std::size_t at = 0; opens_memory && at < route.readers.size(); ++at) {
        action(ranks_[route.readers[at].rank], route.lag(route.readers[at].position));
      }
    };
    for_each_opener([&](const Rank& rank, Index lag) {
      round = std::max(round + lag, rank.wave_begins) - lag;
    });
    list_uses(route, source);
    round = first_fit(round);

    for (const auto& [port, lag] : uses_) {
      port->book(round + lag);
      plan_.rounds = std::max(plan_.rounds, round + lag + 1);
    }
    for_each_opener(
        [&](Rank& rank, Index lag) { rank.wave_ends = std::max(rank.wave_ends, round + lag); });
    latest_round_[flow.route] = round;
    plan_.buckets.push_back({load, flow.route, source, round});
  }

 private:
  struct Rank {
    Port out;
    Port in;
    std::int64_t bytes_packed = 0;
    Index wave_begins = 0;
    Index wave_ends = 0;
  };

  /// Replicas share the sending.
  int choose_source(const Route& route, std::int64_t bytes) {
    const int source = std::ranges::min(route.sources, {}, [&](int rank) {
      return std::pair(ranks_[rank].bytes_packed, node_bytes_[nodes_[rank]]);
    });
    ranks_[source].bytes_packed += bytes;
    node_bytes_[nodes_[source]] += bytes;
    return source;
  }

  void list_uses(const Route& route, int source) {
    uses_.clear();
    switch (route.kind) {
      case Route::Kind::local:
        uses_.emplace_back(&ranks_[source].out, 0);
        break;
      case Route::Kind::broadcast:
        uses_.emplace_back(&everybody_, 0);
        break;
      case Route::Kind::relay:
        for (std::size_t at = 0; at < route.receivers.size(); ++at) {
          uses_.emplace_back(&ranks_[at == 0 ? source : route.receivers[at - 1]].out,
                             route.lag(at));
          uses_.emplace_back(&ranks_[route.receivers[at]].in, route.lag(at));
        }
        break;
    }
  }

  [[nodiscard]] Index first_fit(Index round) const {
    for (bool moved = true; moved;) {
      const Index tried = round;
      for (const auto& [port, lag] : uses_) {
        round = port->first_free(round + lag, capacity_) - lag;
      }
      moved = round != tried;
    }
    return round;
  }

  const std::vector<int>& nodes_;
  Plan& plan_;
  std::uint8_t capacity_;
  Index earliest_round_ = 0;
  std::vector<Rank> ranks_;
  Port everybody_;  // stands for every rank's `in` under the broadcast schedule
  std::vector<std::int64_t> node_bytes_;
  std::vector<Index> latest_round_;            // for each route, where its search starts
  std::vector<std::pair<Port*, Index>> uses_;  // of the bucket being placed, with their lags
};

/// Places one wave. Its flows advance in proportion, so that all its links are busy to the end.
void place_wave(std::span<const Flow> flows, Timetable& timetable) {
  struct Turn {
    double progress;
    const Flow* flow;
    Index load;
  };
  std::vector<Turn> turns;
  for (const Flow& flow : flows) {
    for (Index load = flow.first_load; load < flow.end_load; ++load) {
      turns.push_back(
          {(load - flow.first_load + 0.5) / (flow.end_load - flow.first_load), &flow, load});
    }
  }
  std::ranges::stable_sort(turns, {}, &Turn::progress);

  timetable.begin_wave();
  for (const Turn& turn : turns) {
    timetable.place(*turn.flow, turn.load);
  }
}

}  // namespace

void schedule_rounds(const Roster& roster, const std::vector<Flow>& flows, int ring_slots,
                     Plan& plan) {
  Timetable timetable(roster, ring_slots, plan);
  for (auto first = flows.begin(); first != flows.end(); ++plan.waves) {
    const auto end = std::ranges::upper_bound(first, flows.end(), first->wave, {}, &Flow::wave);
    place_wave({first, end}, timetable);
    first = end;
  }
}

}  // namespace weightcast::plan
