#include "commit/simulation/cluster.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit::simulation {

Cluster::Cluster(const JobShape& shape, bool sets_up) : env(shape) {
  for (int rank = 0; rank < shape.trainers; ++rank) {
    start({.engine = std::nullopt, .rank = rank, .size = shape.trainers});
  }
  for (int number = 0; number < std::ssize(shape.engines); ++number) {
    const int first = launch(number, shape.engines[number]);
    if (number < shape.servers) {
      servers.all.push_back({.number = number, .first = first, .size = shape.engines[number]});
    }
  }
  if (sets_up) {
    settle();
    for (Rank& rank : ranks) {
      require(!rank.outcomes.at(0).fault, "the set-up has failed");
      rank.orders.clear();
      rank.outcomes.clear();
    }
  }
}

void Cluster::start(membership::Seat seat) {
  ranks.emplace_back(env, referee, servers, env.ranks++, seat);
}

void Cluster::request(Request request, std::optional<Deviation> deviation) {
  request.version = request.kind == CallKind::update ? std::ssize(env.script) + 1 : 0;
  request.version = request.is_catch_up ? referee.last_version() : request.version;
  env.script.push_back({std::move(request), deviation});
}

int Cluster::launch(int number, int size) {
  const int first = env.ranks;
  env.note(first, "starts as the first of ", size, " in engine ", number);
  for (int rank = 0; rank < size; ++rank) {
    start({.engine = number, .rank = rank, .size = size});
  }
  return first;
}

int Cluster::join(int number, int size) {
  const int first = launch(number, size);
  run_until([&] {
    return std::none_of(ranks.begin() + first, ranks.end(), std::mem_fn(&Rank::is_joining));
  });
  return first;
}

void Cluster::step() {
  env.now += kTick;
  const int first = env.dice.between(0, std::ssize(ranks) - 1);
  for (int turn = 0; turn < std::ssize(ranks); ++turn) {
    ranks[(first + turn) % ranks.size()].step();
  }
  for (const Server& server : servers.all) {
    referee.inspect(server, ranks);
  }
}

void Cluster::run_for(Time::duration span) {
  for (const Time end = env.now + span; env.now < end;) {
    step();
  }
}

void Cluster::run_until(const std::function<bool()>& done) {
  for (const Time end = env.now + (40 * kTimeout); !done(); step()) {
    require(env.now < end, "the cluster hangs");
  }
}

void Cluster::settle() {
  int quiet_ticks = 0;  // this outlasts any message in flight
  run_until([&] {
    quiet_ticks = std::ranges::all_of(ranks, &Rank::is_at_rest) ? quiet_ticks + 1 : 0;
    return quiet_ticks > 4;
  });
}

Outcome Cluster::attempt(Request request, std::optional<Deviation> deviation) {
  this->request(std::move(request), deviation);
  settle();
  return ranks.front().outcomes.back();
}

}  // namespace weightcast::commit::simulation
