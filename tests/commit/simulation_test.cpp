// Drives the real protocol through seeded schedules of faults. pretend/referee.hpp and
// pretend/schedule.cpp say what must hold.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "commit/simulation/schedule.hpp"

namespace weightcast::commit::simulation {
namespace {

using testing::HasSubstr;

constexpr std::uint64_t kSchedules = 20'000;

/// Only a transfer has buckets, and a newcomer has no weights to compare.
bool can_happen(Phase phase, Mishap mishap, Role role) {
  return (mishap != Mishap::damage || phase == Phase::transfer) &&
         (mishap != Mishap::broken_connection || uses_transport(phase)) &&
         (role != Role::newcomer || phase != Phase::compare);
}

void expect_every_cell(const Coverage& coverage, Phase phase) {
  for (int cell = 0; cell < kMishaps * kRoles; ++cell) {
    const auto mishap = static_cast<Mishap>(cell / kRoles);
    const auto role = static_cast<Role>(cell % kRoles);
    for (const Mode mode : {Mode::in_place, Mode::staged}) {
      EXPECT_TRUE(!can_happen(phase, mishap, role) ||
                  coverage.mishaps.contains({mode, phase, mishap, role}))
          << "no " << name_of(mishap) << " befell a " << name_of(role) << " while " << doing(phase);
    }
  }
}

TEST(Simulation, EveryPromiseHoldsThroughTwentyThousandSchedules) {
  Coverage coverage;
  for (std::uint64_t seed = 0; seed < kSchedules; ++seed) {
    if (const std::optional<std::string> violation = run_schedule(seed, coverage)) {
      FAIL() << *violation;
    }
  }
  for (int phase = 0; phase <= static_cast<int>(last_enumerator(Phase())); ++phase) {
    expect_every_cell(coverage, static_cast<Phase>(phase));
  }
  for (const char* event : {"healed", "finished without an engine", "admitted an engine",
                            "dismissed", "in doubt", "stalled", "checksums differed",
                            "refused for want of a full update", "failed after the commit"}) {
    EXPECT_GE(coverage.events[event], 100) << event;
  }
}

/// The first violation under a network that changes each answer so.
std::string first_violation(const std::function<void(Answer&)>& change) {
  const auto sabotage = [&](Cluster& cluster) {
    cluster.scene.tamper = [&](int /*from*/, std::vector<Letter>& letters) {
      for (Letter& letter : letters) {
        if (auto* answer = std::get_if<Answer>(&letter.message)) {
          change(*answer);
        }
      }
    };
  };
  Coverage coverage;
  for (std::uint64_t seed = 0; seed < kSchedules; ++seed) {
    if (const std::optional<std::string> violation = run_schedule(seed, coverage, sabotage)) {
      return *violation;
    }
  }
  return "none";
}

TEST(Simulation, FailsIfANoIsCountedAsAYes) {
  const std::string violation = first_violation([](Answer& answer) {
    if (answer.phase == Phase::transfer && answer.fault && !answer.fault->stalls_others()) {
      answer.fault.reset();
    }
  });
  EXPECT_THAT(violation, HasSubstr("serves a torn version"));
  EXPECT_THAT(violation, testing::ContainsRegex("^seed [0-9]+: "));
  EXPECT_THAT(violation, HasSubstr("suffers: failure")) << "the history must show the cause";
}

TEST(Simulation, FailsIfChecksumsAreNotCompared) {
  EXPECT_THAT(first_violation([](Answer& answer) { answer.checksums.clear(); }),
              HasSubstr("serves a torn version"));
}

TEST(Simulation, FailsIfAMissingVoteIsForged) {
  Cluster cluster({.mode = Mode::staged});
  cluster[4].on_order = [&](const Order& order, Answer&) {
    if (order.phase == Phase::hold) {
      cluster[4].stick(cluster.scene.now + kTimeout);
    }
  };
  cluster.scene.tamper = [&](int from, std::vector<Letter>& letters) {
    const auto& position = cluster.referee.position();
    if (from == 4 && position &&
        (position->phase == Phase::hold || position->phase == Phase::pause)) {
      letters.push_back({0, Answer{.stamp = position->stamp, .phase = position->phase}});
    }
  };
  EXPECT_THAT([&] { cluster.attempt(); },
              testing::ThrowsMessage<Violation>(
                  HasSubstr("rank 4 serves version 0, but its epoch has committed 1")));
}

}  // namespace
}  // namespace weightcast::commit::simulation
