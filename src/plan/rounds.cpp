// Puts every bucket in the earliest round that has room for it all along its route.
#include <algorithm>
#include <array>
#include <limits>
#include <memory>
#include <optional>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

/// Counts the buckets that one rank sends, or receives, in each round.
class Port {
 public:
  [[nodiscard]] Index first_free(Index round, std::uint8_t capacity) const {
    while (booked(round) >= capacity) {
      ++round;
    }
    return round;
  }
  void book(Index round) {
    const std::size_t page = round / kPageRounds;
    if (page >= pages_.size()) {
      pages_.resize(page + 1);
    }
    if (!pages_[page]) {
      pages_[page] = std::make_unique<Page>();
    }
    ++(*pages_[page])[round % kPageRounds];
  }

 private:
  // A rank far down a relay is idle in most rounds. Counting those too would take memory that
  // grows with the square of the relay's length, so pages are allocated at their first use.
  static constexpr Index kPageRounds = 1024;
  using Page = std::array<std::uint8_t, kPageRounds>;

  [[nodiscard]] std::uint8_t booked(Index round) const {
    const std::size_t page = round / kPageRounds;
    return page < pages_.size() && pages_[page] ? (*pages_[page])[round % kPageRounds] : 0;
  }

  std::vector<std::unique_ptr<Page>> pages_;
};

class RoundScheduler {
 public:
  RoundScheduler(const Roster& roster, int ring_slots, Plan& plan)
      : nodes_(roster.nodes()),
        plan_(plan),
        capacity_(static_cast<std::uint8_t>(buckets_per_round(ring_slots))),
        has_room_for_extra_(2 * (capacity_ + 1) <= ring_slots),
        ranks_(nodes_.size()),
        node_bytes_(nodes_.size()),
        latest_round_(plan.routes.size()) {}

  /// Starts a wave, whose buckets reach a rank only after those of earlier waves. Streams are read
  /// between waves while the transport is idle, so with streams no round spans two waves.
  void begin_wave() {
    earliest_round_ = plan_.stream_ends.empty() ? 0 : plan_.rounds;
    for (Rank& rank : ranks_) {
      rank.wave_begins = rank.wave_ends;
    }
  }

  /// Schedules one bucket and returns its round. With `extra_from`, the round is no earlier than
  /// that one, and may exceed its capacity by one bucket.
  Index place(const BucketRange& range, Index contents,
              std::optional<Index> extra_from = std::nullopt) {
    const Route& route = plan_.routes[range.route];
    const int source = choose_source(route, plan_.contents[contents].bytes);
    const bool opens_memory = range.wave > 0;

    Index round = std::max({earliest_round_, latest_round_[range.route], extra_from.value_or(0)});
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
    latest_round_[range.route] = round;
    plan_.buckets.push_back({contents, range.route, source, round});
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

  /// Picks the replica that has sent the least so far.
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
  bool has_room_for_extra_;  // whether the ring has slots for one more bucket in a round
  Index earliest_round_ = 0;
  std::vector<Rank> ranks_;
  Port everybody_;  // stands for every rank's `in` under the broadcast schedule
  std::vector<std::int64_t> node_bytes_;
  std::vector<Index> latest_round_;            // for each route, where its search starts
  std::vector<std::pair<Port*, Index>> uses_;  // of the bucket being placed, with their lags
};

struct QueuedBucket {
  double progress;
  const BucketRange* range;
  Index contents;
};

/// Interleaves the ranges' buckets in proportion, so that all their links stay busy to the end.
std::vector<QueuedBucket> interleave(std::span<const BucketRange> ranges) {
  std::vector<QueuedBucket> queue;
  for (const BucketRange& range : ranges) {
    for (Index contents = range.first_contents; contents < range.end_contents; ++contents) {
      queue.push_back(
          {(contents - range.first_contents + 0.5) / (range.end_contents - range.first_contents),
           &range, contents});
    }
  }
  std::ranges::stable_sort(queue, {}, &QueuedBucket::progress);
  return queue;
}

/// Schedules one wave. A chain that is much longer than the rest, as for a tensor that every engine
/// rank wants, would take capacity from every other chain that it crosses. So its buckets are
/// placed last, as extras, and spread over the rounds that let them arrive in time.
void place_wave(std::span<const BucketRange> ranges, const Plan& plan, RoundScheduler& scheduler) {
  const auto stops_of = [&](const QueuedBucket& queued) {
    const Route& route = plan.routes[queued.range->route];
    // Readers count, so that a bucket's source does not depend on which ranks share rings.
    return route.kind == Route::Kind::broadcast ? 1 : route.receivers.size() + route.readers.size();
  };
  std::vector<QueuedBucket> queue = interleave(ranges);
  std::size_t stops = 0;
  for (const QueuedBucket& queued : queue) {
    stops += stops_of(queued);
  }
  const auto extras = std::ranges::stable_partition(queue, [&](const QueuedBucket& queued) {
    return 2 * stops_of(queued) * queue.size() <= 3 * stops;
  });

  scheduler.begin_wave();
  Index first = std::numeric_limits<Index>::max();
  Index last = 0;
  for (const QueuedBucket& queued : std::span(queue.begin(), extras.begin())) {
    const Index round = scheduler.place(*queued.range, queued.contents);
    first = std::min(first, round);
    last = std::max(last, round);
  }
  const std::size_t rounds = last - first;
  for (std::size_t placed = 0; const QueuedBucket& queued : extras) {
    const std::size_t leeway = rounds - std::min(rounds, stops_of(queued));
    scheduler.place(*queued.range, queued.contents, first + (leeway * placed++ / extras.size()));
  }
}

}  // namespace

void schedule_rounds(const Roster& roster, const std::vector<BucketRange>& ranges, int ring_slots,
                     Plan& plan) {
  RoundScheduler scheduler(roster, ring_slots, plan);
  for (auto first = ranges.begin(); first != ranges.end(); ++plan.waves) {
    const auto end =
        std::ranges::upper_bound(first, ranges.end(), first->wave, {}, &BucketRange::wave);
    place_wave({first, end}, plan, scheduler);
    first = end;
  }
}

}  // namespace weightcast::plan
