#include "commit/simulation/cluster.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit::simulation {
namespace {

constexpr JobId kJob = 0x5eed;
constexpr int kColocatedNumber = 99;

std::map<int, Mate> make_engine(int first, int size, int number) {
  std::map<int, Mate> mates;
  for (int rank = first; rank < first + size; ++rank) {
    mates[rank] = {.host = text("host", rank), .engine = first, .engine_number = number};
  }
  return mates;
}

Team make_team(const Blueprint& blueprint) {
  Team team{.mates = make_engine(0, blueprint.trainers, kColocatedNumber)};
  for (auto& [rank, mate] : team.mates) {
    mate.is_trainer = true;
    if (!blueprint.colocated) {
      mate.engine = mate.engine_number = std::nullopt;
    }
  }
  for (int number = 0; number < std::ssize(blueprint.engines); ++number) {
    team.mates.merge(make_engine(std::ssize(team.mates), blueprint.engines[number], number));
  }
  return team;
}

}  // namespace

Cluster::Cluster(const Blueprint& blueprint) : Cluster(blueprint, make_team(blueprint)) {}

Cluster::Cluster(const Blueprint& blueprint, const Team& team)
    : scene({kJob, 0, kTimeout, blueprint.mode, blueprint.min_engines}, blueprint.seed),
      referee(scene, team) {
  scene.streams = blueprint.streams;
  for (const auto& [rank, mate] : team.mates) {
    ranks.emplace_back(scene, referee, team, rank, mate);
  }
}

void Cluster::request(Request request) {
  request.version = std::ssize(scene.requests) + 1;
  scene.requests.push_back(std::move(request));
}

int Cluster::join(int number, int size) {
  const int first = std::ssize(ranks);
  scene.note(first, "knocks as engine ", number);
  for (const auto& [rank, mate] : scene.knocking.emplace_back(make_engine(first, size, number))) {
    ranks.emplace_back(scene, referee, referee.team(), rank, mate);
  }
  return first;
}

void Cluster::step() {
  scene.now += kTick;
  const int first = scene.dice.between(0, std::ssize(ranks) - 1);
  for (int turn = 0; turn < std::ssize(ranks); ++turn) {
    ranks[(first + turn) % ranks.size()].step();
  }
}

void Cluster::run_for(Time::duration span) {
  for (const Time end = scene.now + span; scene.now < end;) {
    step();
  }
}

void Cluster::run_until(const std::function<bool()>& done) {
  for (const Time end = scene.now + (40 * kTimeout); !done(); step()) {
    require(scene.now < end, "the cluster hangs");
  }
}

void Cluster::settle() {
  int quiet_ticks = 0;  // what is on its way takes no longer than this waits
  run_until([&] {
    quiet_ticks = std::ranges::all_of(ranks, &Rank::is_at_rest) ? quiet_ticks + 1 : 0;
    return quiet_ticks > 4;
  });
}

Outcome Cluster::attempt(Request request) {
  this->request(std::move(request));
  settle();
  return ranks.front().outcomes.at(scene.requests.size() - 1);
}

}  // namespace weightcast::commit::simulation
