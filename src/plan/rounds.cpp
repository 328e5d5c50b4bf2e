// Puts every bucket in the earliest round that has room for it all along its route. Between GPUs,
// it also picks the ranks at which the bucket enters the nodes, and books the NICs that it leaves
// by.
#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "base/options.hpp"
#include "plan/rails.hpp"
#include "plan/rotations.hpp"
#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

/// Counts the buckets that pass one place, such as into a rank, in each round.
class Port {
 public:
  [[nodiscard]] std::uint8_t booked(Index round) const {
    const std::size_t page = round / kPageRounds;
    return page < pages_.size() && pages_[page] ? (*pages_[page])[round % kPageRounds] : 0;
  }
  [[nodiscard]] Index first_free(Index round, int capacity) const {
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

  std::vector<std::unique_ptr<Page>> pages_;
};

/// For each node, how many of its ranks' sends a rail must take. That is more than one if no node
/// of the engines has as many GPUs, since then they receive on fewer rails.
std::vector<int> count_ranks_per_rail(const Roster& roster, const Rails& rails) {
  int receiving = 1;
  for (const Roster::Group& group : roster.groups()) {
    for (const int rank : group.ranks) {
      receiving = std::max(receiving, group.side == Side::rollout ? rails.gpu_of(rank) + 1 : 1);
    }
  }
  std::vector<int> ranks(roster.size());
  for (int node = 0; node < std::ssize(ranks); ++node) {
    const int gpus = std::max(1, static_cast<int>(rails.ranks_on(node).size()));
    ranks[node] = (gpus + receiving - 1) / receiving;
  }
  return ranks;
}

class RoundScheduler {
 public:
  RoundScheduler(const Roster& roster, const Options& options, Plan& plan)
      : rails_(roster),
        plan_(plan),
        capacity_(buckets_per_round(options.ring_slots)),
        has_room_for_extra_(2 * (capacity_ + 1) <= options.ring_slots),
        rotates_(is_gpu_transport(options.transport)),
        books_rails_(options.transport == Transport::nccl),
        ranks_(roster.size()),
        ranks_per_rail_(count_ranks_per_rail(roster, rails_)),
        node_bytes_(roster.size()) {
    for (const Route& route : plan.routes) {
      chains_.push_back({Rotations(route, roster.nodes())});
    }
  }

  /// Starts a wave, whose buckets reach a rank only after those of earlier waves. Streams are read
  /// between waves while the transport is idle, so with streams no round spans two waves.
  void begin_wave(std::span<const BucketRange> ranges) {
    earliest_round_ = plan_.stream_ends.empty() ? 0 : plan_.rounds;
    for (Rank& rank : ranks_) {
      rank.wave_begins = rank.wave_ends;
      rank.wave_entries = 0;
    }
    for (const BucketRange& range : ranges) {
      if (chains_[range.route].rotations.count() > 1) {
        entry_of(range).wave_entries += range.end_contents - range.first_contents;
      }
    }
  }

  /// Schedules one bucket and returns its round. With `extra_from`, the round is no earlier than
  /// that one, and may exceed its capacity by one bucket.
  Index place(const BucketRange& range, Index contents,
              std::optional<Index> extra_from = std::nullopt) {
    Chain& chain = chains_[range.route];
    Bucket bucket{contents, range.route,
                  choose_source(plan_.routes[range.route], plan_.contents[contents].bytes),
                  std::max({earliest_round_, chain.latest_round, extra_from.value_or(0)})};
    const int capacity = extra_from && has_room_for_extra_ ? capacity_ + 1 : capacity_;
    if (gains_by_rotating(range)) {
      choose_rotation(range, capacity, bucket);
    } else {
      bucket.round = first_fit(bucket, after_earlier_waves(range, bucket), capacity);
    }

    all_uses(bucket, capacity, [&](Port& port, Index lag, int /*room*/) {
      port.book(bucket.round + lag);
      plan_.rounds = std::max(plan_.rounds, bucket.round + lag + 1);
      return true;
    });
    for_each_opener(range, bucket, [&](Rank& rank, Index lag) {
      rank.wave_ends = std::max(rank.wave_ends, bucket.round + lag);
    });
    plan_.buckets.push_back(bucket);
    return chain.latest_round = bucket.round;
  }

 private:
  struct Rank {
    Port out;
    Port in;
    Port rail;     // the sends of the node's ranks that leave through this rank's NIC
    Port entries;  // into the cycle that this rank begins, at any of its stops
    std::int64_t bytes_packed = 0;
    Index wave_begins = 0;
    Index wave_ends = 0;
    Index wave_entries = 0;  // how many buckets of this wave enter that cycle
  };
  /// One of the routes that the buckets came with.
  struct Chain {
    Rotations rotations;
    std::map<Index, Index> routes = {};  // of the rotations that have been tried
    Index latest_round = 0;              // where its search starts
  };

  /// Picks the replica that has sent the least so far.
  int choose_source(const Route& route, std::int64_t bytes) {
    const int source = std::ranges::min(route.sources, {}, [&](int rank) {
      return std::pair(ranks_[rank].bytes_packed, node_bytes_[rails_.node_of(rank)]);
    });
    ranks_[source].bytes_packed += bytes;
    node_bytes_[rails_.node_of(source)] += bytes;
    return source;
  }

  Rank& entry_of(const BucketRange& range) {
    const Index position = chains_[range.route].rotations.first_entry();
    return ranks_[plan_.routes[range.route].receivers[position]];
  }

  /// A rotated wave must have gone round a node's cycle before the next one enters, which idles
  /// the NICs for two rounds fewer than the cycle has stops. That must be a small part of the wave.
  bool gains_by_rotating(const BucketRange& range) {
    constexpr Index kRoundsPerIdleRound = 16;
    const Rotations& rotations = chains_[range.route].rotations;
    if (!rotates_ || rotations.count() == 1) {
      return false;
    }
    return range.wave == 0 || entry_of(range).wave_entries >=
                                  (rotations.widest() - 2) * kRoundsPerIdleRound * capacity_;
  }

  /// Gives the bucket a rotation's route, and the earliest round for it.
  ///
  /// No more buckets enter a cycle in a round than one rank could take. In bursts they would leave
  /// a node with a single NIC idle while they go round. Buckets move on by one stop a round, so the
  /// entries move back by one. That uses all NICs equally, and with an even capacity it fills every
  /// rank's rounds. Any other choice tends to repeat for the rest of the update, so only an odd
  /// capacity takes another rotation to fill a gap.
  void choose_rotation(const BucketRange& range, int capacity, Bucket& bucket) {
    const Rotations& rotations = chains_[range.route].rotations;
    Port& entries = entry_of(range).entries;
    const Index lag = rotations.first_entry();
    const Index choices = capacity % 2 == 0 ? 1 : rotations.widest();
    const auto has_room = [&](const Port& port, Index later, int room) {
      return port.booked(bucket.round + later) < room;
    };
    for (;; ++bucket.round) {
      const Index entered = entries.first_free(bucket.round + lag, capacity);
      bucket.round = entered - lag;
      const Index first =
          entries.booked(entered) + rotations.count() - (entered % rotations.count());
      for (Index rotation = first; rotation < first + choices; ++rotation) {
        bucket.route = route_of(range, rotation % rotations.count());
        if (all_uses(bucket, capacity, has_room) &&
            after_earlier_waves(range, bucket) == bucket.round) {
          entries.book(entered);
          return;
        }
      }
    }
  }

  Index route_of(const BucketRange& range, Index rotation) {
    if (rotation == 0) {
      return range.route;
    }
    Chain& chain = chains_[range.route];
    const auto [found, is_new] = chain.routes.try_emplace(rotation, plan_.routes.size());
    if (is_new) {
      plan_.routes.push_back(chain.rotations.rotate(plan_.routes[range.route], rotation));
    }
    return found->second;
  }

  /// Calls `action` with each rank on which the bucket may open a parameter, and its lag.
  template <typename Action>
  void for_each_opener(const BucketRange& range, const Bucket& bucket, const Action& action) {
    const Route& route = plan_.routes[bucket.route];
    for (std::size_t at = 0; range.wave > 0 && at < route.receivers.size(); ++at) {
      action(ranks_[route.receivers[at]], route.lag(at));
    }
    for (std::size_t at = 0; range.wave > 0 && at < route.readers.size(); ++at) {
      action(ranks_[route.readers[at].rank], route.lag(route.readers[at].position));
    }
  }

  /// The first round, from the bucket's, in which it would overtake no bucket of an earlier wave.
  Index after_earlier_waves(const BucketRange& range, const Bucket& bucket) {
    Index round = bucket.round;
    for_each_opener(range, bucket, [&](const Rank& rank, Index lag) {
      round = std::max(round + lag, rank.wave_begins) - lag;
    });
    return round;
  }

  /// Whether `accepts` is true of each port that the bucket uses, with its lag and its capacity.
  template <typename Predicate>
  bool all_uses(const Bucket& bucket, int capacity, const Predicate& accepts) {
    const Route& route = plan_.routes[bucket.route];
    if (route.kind != Route::Kind::relay) {
      const bool is_local = route.kind == Route::Kind::local;
      return accepts(is_local ? ranks_[bucket.source].out : everybody_, 0, capacity);
    }
    int from = bucket.source;
    for (Index lag = 0; const int to : route.receivers) {
      if (!accepts(ranks_[from].out, lag, capacity) || !accepts(ranks_[to].in, lag, capacity)) {
        return false;
      }
      // The receiver's end of the rail is its own NIC, which `in` has booked.
      if (const int node = rails_.node_of(from); books_rails_ && node != rails_.node_of(to)) {
        const int room = std::min(capacity * ranks_per_rail_[node], UINT8_MAX);
        if (!accepts(ranks_[rails_.proxy(from, to)].rail, lag, room)) {
          return false;
        }
      }
      from = to;
      ++lag;
    }
    return true;
  }

  Index first_fit(const Bucket& bucket, Index round, int capacity) {
    for (bool moved = true; moved;) {
      const Index tried = round;
      all_uses(bucket, capacity, [&](const Port& port, Index lag, int room) {
        round = port.first_free(round + lag, room) - lag;
        return true;
      });
      moved = round != tried;
    }
    return round;
  }

  Rails rails_;
  Plan& plan_;
  int capacity_;
  bool has_room_for_extra_;  // whether the ring has slots for one more bucket in a round
  bool rotates_;             // ranks have GPUs, which may have a NIC each
  bool books_rails_;         // a send may leave through another rank's NIC
  Index earliest_round_ = 0;
  std::vector<Rank> ranks_;
  Port everybody_;  // stands for every rank's `in` under the broadcast schedule
  std::vector<int> ranks_per_rail_;
  std::vector<std::int64_t> node_bytes_;
  std::vector<Chain> chains_;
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

  scheduler.begin_wave(ranges);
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

void schedule_rounds(const Roster& roster, const std::vector<BucketRange>& ranges,
                     const Options& options, Plan& plan) {
  RoundScheduler scheduler(roster, options, plan);
  for (auto first = ranges.begin(); first != ranges.end(); ++plan.waves) {
    const auto end =
        std::ranges::upper_bound(first, ranges.end(), first->wave, {}, &BucketRange::wave);
    place_wave({first, end}, plan, scheduler);
    first = end;
  }
}

}  // namespace weightcast::plan
