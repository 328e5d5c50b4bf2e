#include "commit/simulation/healing.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace weightcast::commit::simulation {
namespace {

/// The first full update must succeed. If a trainer rank has skipped, given up or changed a call,
/// one of this many must.
constexpr int kTriesAfterDeviation = 3;

/// The first rank of the last engine that was started with each number.
std::map<int, int> last_launches(const Cluster& cluster) {
  std::map<int, int> launches;
  for (const Rank& rank : cluster.ranks) {
    if (rank.seat.engine && rank.seat.rank == 0) {
      launches[*rank.seat.engine] = rank.id();
    }
  }
  return launches;
}

/// An engine is also broken if some of its ranks were admitted with those of an earlier launch.
bool is_broken(const Cluster& cluster, int first) {
  const View& view = cluster.referee.view();
  const auto ranks = cluster.ranks.begin() + first;
  return std::any_of(ranks, ranks + ranks->seat.size, [&](const Rank& it) {
    return it.is_gone() || view.has(it.id()) != view.has(first);
  });
}

/// The ranks meet between their tries or do not, and they repeat a version or take the next.
void update_until_it_succeeds(Cluster& cluster, bool has_deviated) {
  const int style = has_deviated ? cluster.env.dice.between(0, 2) : 0;
  const int tries = has_deviated ? kTriesAfterDeviation : 1;
  cluster.request();
  for (int done = 1; done < tries; ++done) {
    if (style != 0) {
      cluster.settle();
      if (!cluster[0].outcomes.back().fault) {
        break;
      }
    }
    if (style == 1) {
      ScriptedCall again = cluster.env.script.back();
      cluster.env.script.push_back(std::move(again));
    } else {
      cluster.request();
    }
  }
  cluster.settle();
  for (int rank = 0; rank < cluster.env.shape.trainers; ++rank) {
    require(!cluster[rank].outcomes.back().fault,
            "the faults have stopped, yet full update number ", tries, " fails");
  }
}

}  // namespace

int launch_engine(Cluster& cluster, int number) {
  const std::vector<int>& sizes = cluster.env.shape.engines;
  return cluster.launch(number, number < std::ssize(sizes) ? sizes[number] : 1 + (number % 2));
}

void heal(Cluster& cluster, bool has_deviated, Coverage& coverage) {
  const JobShape& shape = cluster.env.shape;
  if (std::ranges::any_of(cluster.ranks,
                          [](const Rank& it) { return it.is_trainer() && it.is_gone(); })) {
    return;
  }
  std::map<int, int> whole = last_launches(cluster);
  const auto count_whole = [&] { return std::ssize(whole) + (shape.colocated ? 1 : 0); };
  std::erase_if(whole, [&](const auto& it) { return is_broken(cluster, it.second); });
  if (!shape.min_engines || count_whole() < *shape.min_engines) {
    for (const auto& [number, first] : last_launches(cluster)) {
      if (!whole.contains(number)) {
        whole[number] = launch_engine(cluster, number);
      }
    }
    cluster.settle();
  }
  for (Server& server : cluster.servers.all) {
    server.fails_at.reset();
  }

  update_until_it_succeeds(cluster, has_deviated);
  for (const auto& [number, first] : whole) {
    for (int rank = first; rank < first + cluster[first].seat.size; ++rank) {
      require(cluster[rank].serves() == cluster.env.script.back().request.version, "rank ", rank,
              " was not healed");
    }
  }
  coverage.count("healed");
  coverage.count("healed after a deviation", has_deviated);
  coverage.count("healed with servers", shape.servers > 0);
}

}  // namespace weightcast::commit::simulation
