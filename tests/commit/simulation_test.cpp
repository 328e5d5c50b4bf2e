// Drives the real protocol through seeded schedules of faults. simulation/referee.cpp and
// simulation/schedule.cpp say what must hold.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "commit/simulation/schedule.hpp"

namespace weightcast::commit::simulation {
namespace {

using testing::HasSubstr;

constexpr std::uint64_t kSchedules = 12'000;

/// Thousands of ranks are refused here, and rank 0 would log each.
const int kQuiet = setenv("SPDLOG_LEVEL", "error", /*replace=*/0);

/// Only a transfer has buckets, a provisional engine has no weights to compare, and some faults
/// need an order in progress.
bool can_happen(Phase phase, Injection injection, Role role) {
  const bool has_part = (phase != Phase::read || role <= Role::trainer) &&
                        (phase != Phase::compare || role == Role::coordinator) &&
                        (phase != Phase::prepare || role != Role::worker);
  return (injection != Injection::damage || phase == Phase::transfer) &&
         (injection != Injection::broken_connection || uses_transport(phase)) &&
         (role != Role::provisional || phase != Phase::compare) &&
         (injection < Injection::stuck || has_part);
}

/// The faults that could hit some role in some phase without servers, and have not.
std::vector<Coverage::Cell> find_gaps(const Coverage& coverage) {
  std::vector<Coverage::Cell> gaps;
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    std::vector<Phase> phases = phases_of(mode);
    phases.push_back(Phase::compare);
    for (const Phase phase : phases) {
      for (int cell = 0; cell < kInjections * kRoles; ++cell) {
        const auto injection = static_cast<Injection>(cell / kRoles);
        const auto role = static_cast<Role>(cell % kRoles);
        if (can_happen(phase, injection, role) &&
            !coverage.injections.contains({mode, phase, injection, role})) {
          gaps.emplace_back(mode, phase, injection, role);
        }
      }
    }
  }
  return gaps;
}

/// Fewer schedules reach the servers' phases, so each of those phases need only see every fault and
/// every role, and not every pair of the two.
void expect_every_row_and_column(const Coverage& coverage, Phase phase) {
  std::set<Injection> injections;
  std::set<Role> roles;
  for (const auto& [mode, when, injection, role] : coverage.injections) {
    if (when == phase) {
      injections.insert(injection);
      roles.insert(role);
    }
  }
  EXPECT_EQ(std::ssize(injections), static_cast<int>(Injection::damage)) << doing(phase);
  EXPECT_EQ(std::ssize(roles), kRoles) << doing(phase);
}

TEST(Simulation, EveryPromiseHoldsThroughTwelveThousandSchedules) {
  Coverage coverage;
  std::uint64_t seed = 0;
  for (; seed < kSchedules; ++seed) {
    if (const std::optional<std::string> violation = run_schedule(seed, coverage)) {
      FAIL() << *violation;
    }
  }
  for (const Coverage::Cell& gap : find_gaps(coverage)) {
    const auto [mode, phase, injection, role] = gap;
    SCOPED_TRACE(
        text("aiming at ", name_of(injection), " of a ", name_of(role), " while ", doing(phase)));
    for (; !coverage.injections.contains(gap); ++seed) {
      ASSERT_LT(seed, 2 * kSchedules);
      if (const std::optional<std::string> violation = run_schedule(seed, coverage, {}, gap)) {
        FAIL() << *violation;
      }
    }
  }
  for (const Phase phase : {Phase::pause_servers, Phase::prepare_workers, Phase::finish_servers,
                            Phase::resume_servers, Phase::recover_servers}) {
    expect_every_row_and_column(coverage, phase);
  }
  for (const char* event :
       {"healed", "finished without an engine", "admitted an engine", "evicted", "in doubt",
        "stalled", "checksums differed", "refused for want of a full update",
        "failed after the commit", "failed while joining", "failed in the set-up",
        "formed with a replacement", "died while joining late", "healed after a deviation",
        "healed with servers", "caught an engine up"}) {
    EXPECT_GE(coverage.events[event], 50) << event;
  }
}

/// The first violation under a network that changes each message of that type so.
template <typename Content>
std::string first_violation(const std::function<void(Content&)>& change) {
  const auto sabotage = [&](Cluster& cluster) {
    cluster.env.tamper = [&](int /*from*/, std::vector<Outgoing>& outbox) {
      for (Outgoing& outgoing : outbox) {
        if (auto* content = std::get_if<Content>(&outgoing.message)) {
          change(*content);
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
  const std::string violation = first_violation<Answer>([](Answer& answer) {
    if (answer.phase == Phase::transfer && answer.fault && !answer.fault->stalls_others()) {
      answer.fault.reset();
    }
  });
  EXPECT_THAT(violation, HasSubstr("torn"));
  EXPECT_THAT(violation, testing::ContainsRegex("^seed [0-9]+: "));
  EXPECT_THAT(violation, HasSubstr("suffers: failure")) << "the history must show the cause";
}

TEST(Simulation, FailsIfChecksumsAreNotCompared) {
  const std::string violation = first_violation<Answer>([](Answer& answer) {
    if (auto* transferred = std::get_if<Transferred>(&answer.reply)) {
      transferred->checksums = {};
    }
  });
  EXPECT_THAT(violation, HasSubstr("torn"));
}

TEST(Simulation, FailsIfRanksCommitDifferentCalls) {
  const std::string violation = first_violation<Answer>([](Answer& answer) {
    if (answer.fault && answer.fault->message.ends_with("makes another call")) {
      answer.fault.reset();
    }
  });
  EXPECT_THAT(violation, HasSubstr("did not make the call that has succeeded"));
}

std::string first_violation_if_recovery(bool may_resume) {
  return first_violation<Order>([&](Order& order) {
    if (auto* recovery = std::get_if<RecoverServers>(&order.task)) {
      recovery->may_resume = may_resume;
    }
  });
}

TEST(Simulation, FailsIfATornServerResumes) {
  EXPECT_THAT(first_violation_if_recovery(true), HasSubstr("runs on torn or stale weights"));
}

TEST(Simulation, FailsIfAnUntouchedServerStaysPaused) {
  EXPECT_THAT(first_violation_if_recovery(false), HasSubstr("stays paused, though nothing was"));
}

TEST(Simulation, FailsIfAMissingVoteIsForged) {
  Cluster cluster({.mode = Mode::staged});
  cluster[4].on_order = [&](const Order& order, Answer&) {
    if (order.phase() == Phase::hold) {
      cluster[4].stick(cluster.env.now + kTimeout);
    }
  };
  cluster.env.tamper = [&](int from, std::vector<Outgoing>& outbox) {
    const auto& position = cluster.referee.position();
    if (from == 4 && position &&
        (position->phase == Phase::hold || position->phase == Phase::pause)) {
      outbox.push_back({{0}, Answer{.stamp = position->stamp, .phase = position->phase}});
    }
  };
  EXPECT_THAT([&] { cluster.attempt(); },
              testing::ThrowsMessage<Violation>(
                  HasSubstr("rank 4 serves version 0, but its epoch has committed 1")));
}

}  // namespace
}  // namespace weightcast::commit::simulation
