// The guards that the coordinator runs, and the errors that faults become. Ranks 0 and 1 are the
// trainer, 2 and 3 one engine, and 4 another.
#include <optional>
#include <system_error>

#include "base/failure.hpp"
#include "base/throws.hpp"
#include "commit/examples.hpp"

namespace weightcast::commit::simulation {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

void answer_with(Rank& rank, Phase phase, std::function<void(const Order&, Answer&)> change) {
  rank.on_order = [phase, change = std::move(change)](const Order& order, Answer& answer) {
    if (order.phase() == phase) {
      change(order, answer);
    }
  };
}

Comparisons& comparisons_in(Answer& answer) {
  if (auto* prepared = std::get_if<Prepared>(&answer.reply)) {
    return prepared->comparisons;
  }
  auto* transferred = std::get_if<Transferred>(&answer.reply);
  return transferred != nullptr ? transferred->comparisons : std::get<Comparisons>(answer.reply);
}

TEST(Guards, ARankWithAnotherPlanIsRefusedBeforeAnyPause) {
  Cluster cluster;
  cluster.attempt();
  answer_with(cluster[3], Phase::prepare,
              [](const Order&, Answer& it) { std::get<Prepared>(it.reply).plan = 7; });
  EXPECT_EQ(cluster.attempt().reached, Phase::prepare);
  EXPECT_THAT(errors(cluster),
              Each(HasSubstr("rank 3 on host3 computed a different plan from rank 0")));
  EXPECT_EQ(cluster[4].serves(), 1);
}

TEST(Guards, AnEngineThatMissedACommitStillHoldsTheRestOfThatVersion) {
  Cluster cluster;
  const auto holds = [&](int rank, const std::vector<Version>& bases) {
    answer_with(cluster[rank], Phase::prepare,
                [=](const Order&, Answer& it) { std::get<Prepared>(it.reply).bases = bases; });
  };
  holds(2, {7, 8});
  holds(3, {8});
  EXPECT_FALSE(cluster.attempt().fault);
  holds(4, {7});
  cluster.attempt();
  EXPECT_THAT(errors(cluster), Each(HasSubstr("version 8 but rank 4 on host4 holds version 7")));
}

TEST(Guards, ReplicasThatDifferStartOverOnceAndAreNamedFromThenOn) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    for (const Phase phase : {Phase::prepare, Phase::read, Phase::transfer}) {
      Cluster cluster({.mode = mode, .streams = true});
      for (const std::uint64_t rank : {0, 1}) {
        answer_with(cluster[static_cast<int>(rank)], phase, [=](const Order& order, Answer& it) {
          comparisons_in(it).replicas = {{5, order.stamp.epoch == 0 ? "" : "norm", rank},
                                         {6, "", 9}};
        });
      }
      for (const Version version : {1, 2}) {
        const Outcome outcome = cluster.attempt();
        EXPECT_EQ(outcome.stamp.epoch, 1);
        EXPECT_THAT(outcome.stats.diverged, ElementsAre("norm"));
        EXPECT_EQ(cluster[4].serves(), version);
      }
      EXPECT_THAT(cluster[0].participant.coordinator()->members().view().pinned, ElementsAre(5));
    }
  }
}

template <typename Expected>
void expect_raised_as(const auto& thrown) {
  try {
    throw thrown;
  } catch (const std::exception&) {
    const Fault fault = current_fault(3, "preparing");
    EXPECT_TRUE(fault.stalls_others());
    EXPECT_THAT([&] { throw_fault(fault); }, test::throws<Expected>("rank 3", "while preparing"));
  }
}

TEST(Guards, OnlyAFailureOfTheTransportSaysToUpdateAgain) {
  expect_raised_as<OutOfMemoryError>(std::bad_alloc());
  expect_raised_as<OutOfMemoryError>(AllocationFailure("the GPU is full"));
  expect_raised_as<OutOfMemoryError>(
      std::system_error(std::make_error_code(std::errc::resource_unavailable_try_again)));
  expect_raised_as<InternalError>(std::out_of_range("map::at"));
  expect_raised_as<InternalError>(std::bad_optional_access());
  expect_raised_as<TransportError>(Failure("MPI failed"));
  expect_raised_as<TransportError>(
      std::system_error(std::make_error_code(std::errc::connection_reset)));
}

}  // namespace
}  // namespace weightcast::commit::simulation
