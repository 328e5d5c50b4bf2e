// Puts every bucket in the earliest round that has room for it all along its route.
#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

/// Counts the buckets that one rank sends, or receives, in each round.
class Port {
 public:
  [[nodiscard]] Index first_free(Index round, std::uint8_t capacity) const {
    while (round < booked_.size() && booked_[round] >= capacity) {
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
  Timetable(const Roster& roster, int ring_slots, Plan& plan)
      : nodes_(roster.nodes()),
        plan_(plan),
        capacity_(static_cast<std::uint8_t>(buckets_per_round(ring_slots))),
        has_room_for_extra_(2 * (capacity_ + 1) <= ring_slots),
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

  /// Gives its round. With `extra_from`, that is no earlier one, and may be full already.
  Index place(const Flow& flow, Index load, std::optional<Index> extra_from = std::nullopt) {
    const Route& route = plan_.routes[flow.route];
    const int source = choose_source(route, plan_.loads[load].bytes);
    const bool opens_memory = flow.wave > 0;

    Index round = std::max({earliest_round_, latest_round_[flow.route], extra_from.value_or(0)});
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
    round = first_fit(round, extra_from && has_room_for_extra_ ? capacity_ + 1 : capacity_);

    for (const auto& [port, lag] : uses_) {
      port->book(round + lag);
      plan_.rounds = std::max(plan_.rounds, round + lag + 1);
    }
    for_each_opener(
        [&](Rank& rank, Index lag) { rank.wave_ends = std::max(rank.wave_ends, round + lag); });
    latest_round_[flow.route] = round;
    plan_.buckets.push_back({load, flow.route, source, round});
    return round;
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

  [[nodiscard]] Index first_fit(Index round, std::uint8_t capacity) const {
    for (bool moved = true; moved;) {
      const Index tried = round;
      for (const auto& [port, lag] : uses_) {
        round = port->first_free(round + lag, capacity) - lag;
      }
      moved = round != tried;
    }
    return round;
  }

  const std::vector<int>& nodes_;
  Plan& plan_;
  std::uint8_t capacity_;
  bool has_room_for_extra_;  // in the ring
  Index earliest_round_ = 0;
  std::vector<Rank> ranks_;
  Port everybody_;  // stands for every rank's `in` under the broadcast schedule
  std::vector<std::int64_t> node_bytes_;
  std::vector<Index> latest_round_;            // for each route, where its search starts
  std::vector<std::pair<Port*, Index>> uses_;  // of the bucket being placed, with their lags
};

struct Turn {
  double progress;
  const Flow* flow;
  Index load;
};

/// The flows advance in proportion, so that all their links are busy to the end.
std::vector<Turn> take_turns(std::span<const Flow> flows) {
  std::vector<Turn> turns;
  for (const Flow& flow : flows) {
    for (Index load = flow.first_load; load < flow.end_load; ++load) {
      turns.push_back(
          {(load - flow.first_load + 0.5) / (flow.end_load - flow.first_load), &flow, load});
    }
  }
  std::ranges::stable_sort(turns, {}, &Turn::progress);
  return turns;
}

/// A chain that is much longer than the rest, as for a tensor that every rank of every engine
/// wants, crosses each of them once in each engine, and would cost it a place every time. So its
/// buckets come last, as extras, and are spread over the rounds that let them arrive in time.
void place_wave(std::span<const Flow> flows, const Plan& plan, Timetable& timetable) {
  const auto stops_of = [&](const Turn& turn) {
    const Route& route = plan.routes[turn.flow->route];
    // Readers count, so that a bucket's source does not depend on which ranks share rings.
    return route.kind == Route::Kind::broadcast ? 1 : route.receivers.size() + route.readers.size();
  };
  std::vector<Turn> turns = take_turns(flows);
  std::size_t stops = 0;
  for (const Turn& turn : turns) {
    stops += stops_of(turn);
  }
  const auto extras = std::ranges::stable_partition(
      turns, [&](const Turn& turn) { return 2 * stops_of(turn) * turns.size() <= 3 * stops; });

  timetable.begin_wave();
  Index first = std::numeric_limits<Index>::max();
  Index last = 0;
  for (const Turn& turn : std::span(turns.begin(), extras.begin())) {
    const Index round = timetable.place(*turn.flow, turn.load);
    first = std::min(first, round);
    last = std::max(last, round);
  }
  const std::size_t rounds = last - first;
  for (std::size_t placed = 0; const Turn& turn : extras) {
    const std::size_t leeway = rounds - std::min(rounds, stops_of(turn));
    timetable.place(*turn.flow, turn.load, first + (leeway * placed++ / extras.size()));
  }
}

}  // namespace

void schedule_rounds(const Roster& roster, const std::vector<Flow>& flows, int ring_slots,
                     Plan& plan) {
  Timetable timetable(roster, ring_slots, plan);
  for (auto first = flows.begin(); first != flows.end(); ++plan.waves) {
    const auto end = std::ranges::upper_bound(first, flows.end(), first->wave, {}, &Flow::wave);
    place_wave({first, end}, plan, timetable);
    first = end;
  }
}

}  // namespace weightcast::plan
