// Drives the real state machines over a pretend network, with a pretend clock.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <map>

#include "base/text.hpp"
#include "plan/dice.hpp"
#include "protocol/member.hpp"

namespace weightcast::protocol {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;

constexpr auto kTimeout = 8s;
constexpr auto kTick = 50ms;

/// Ranks 0 and 1 are trainers, 2 and 3 one engine, and 4 another.
class Cluster {
 public:
  struct Rank {
    explicit Rank(int rank) : member({{0, 1, 2, 2, 4}, 0, kTimeout}, rank) {}

    Member member;
    bool running = true;  ///< otherwise dead or frozen
    /// Does an order's work. Returning false leaves it to be asked again at the next tick.
    std::function<bool(const Order&, Answer&)> work = [](auto&, auto&) { return true; };
    std::optional<Order> in_hand;
    std::vector<Order> orders;
    std::vector<Outcome> outcomes;

    [[nodiscard]] bool resumed() const {
      return !orders.empty() && orders.back().phase == Phase::resume;
    }
  };

  explicit Cluster(int seed = 0) : dice_(seed) {
    for (int rank = 0; rank < 5; ++rank) {
      ranks.emplace_back(rank);
    }
  }

  void begin(const std::vector<int>& trainers = {0, 1}) {
    for (const int rank : trainers) {
      ranks[rank].member.begin({.version = 7}, now);
    }
  }

  void run_for(std::chrono::seconds span) {
    for (const Time end = now + span; now < end; now += kTick) {
      for (int rank = 0; rank < std::ssize(ranks); ++rank) {
        if (ranks[rank].running) {
          step(rank);
        }
      }
    }
  }

  /// Of each running rank's latest outcome; empty where it succeeded.
  [[nodiscard]] std::vector<std::string> errors() const {
    std::vector<std::string> messages;
    for (const Rank& rank : ranks) {
      if (rank.running) {
        messages.push_back(rank.outcomes.empty()
                               ? "no outcome"
                               : rank.outcomes.back().fault.value_or(Fault()).message);
      }
    }
    return messages;
  }

  std::deque<Rank> ranks;
  Time now;

 private:
  void step(int index) {
    Rank& rank = ranks[index];
    for (int from = 0; from < std::ssize(ranks); ++from) {
      std::deque<Bytes>& link = links_[{from, index}];
      for (; !link.empty() && !rank.member.has_outcome() && !dice_.one_in(3); link.pop_front()) {
        rank.member.hear(from, decode<Message>(link.front()), now);
      }
    }
    rank.member.tick(now);
    if (!rank.in_hand || rank.member.has_outcome()) {
      rank.in_hand.reset();
      if (const std::optional<Instruction> next = rank.member.next_instruction()) {
        if (const auto* order = std::get_if<Order>(&*next)) {
          rank.orders.push_back(rank.in_hand.emplace(*order));
        } else {
          rank.outcomes.push_back(std::get<Outcome>(*next));
        }
      }
    }
    if (rank.in_hand) {
      Answer answer{.attempt = rank.in_hand->attempt, .phase = rank.in_hand->phase};
      if (rank.work(*rank.in_hand, answer)) {
        rank.member.answer(answer);
        rank.in_hand.reset();
      }
    }
    for (const Letter& letter : rank.member.take_outbox()) {
      if (rank.running || dice_.one_in(2)) {  // a rank may die halfway through its letters
        links_[{index, letter.to}].push_back(encode(letter.message));
      }
    }
  }

  test::Dice dice_;
  std::map<std::pair<int, int>, std::deque<Bytes>> links_;
};

TEST(Protocol, EachEngineRunsOnToItsOwnHighestStep) {
  Cluster cluster;
  for (const int rank : {2, 3, 4}) {
    cluster.ranks[rank].work = [rank](const Order& order, Answer& answer) {
      answer.steps = order.phase == Phase::hold ? 10 * rank : 0;
      return true;
    };
  }
  cluster.begin();
  cluster.run_for(kTimeout);
  EXPECT_THAT(cluster.errors(), Each(""));
  EXPECT_EQ(cluster.ranks[2].orders.at(2).steps, 30);
  EXPECT_EQ(cluster.ranks[3].orders.at(2).steps, 30);
  EXPECT_EQ(cluster.ranks[4].orders.at(2).steps, 40);
}

TEST(Protocol, ALongTransferIsNoStallWhileAnybodyMakesProgress) {
  Cluster cluster;
  cluster.ranks[3].work = [&](const Order& order, Answer&) {
    cluster.ranks[3].member.note_progress();
    return order.phase != Phase::transfer || cluster.now > Time() + (5 * kTimeout);
  };
  cluster.begin();
  cluster.run_for(6 * kTimeout);
  EXPECT_THAT(cluster.errors(), Each(""));
}

TEST(Protocol, AStuckRankIsBlamedAndNotThoseThatItStarves) {
  Cluster cluster;
  for (const int rank : {2, 3, 4}) {
    cluster.ranks[rank].work = [&, rank](const Order& order, Answer&) {
      cluster.ranks[rank].member.set_starved(rank != 3);
      return order.phase != Phase::transfer;
    };
  }
  cluster.begin();
  cluster.run_for(2 * kTimeout);
  EXPECT_THAT(cluster.errors(),
              Each(testing::StartsWith("rank 3 made no progress while transferring")));
}

TEST(Protocol, IdleTimeHasNoDeadline) {
  Cluster cluster;
  cluster.run_for(10 * kTimeout);
  EXPECT_THAT(cluster.errors(), Each("no outcome"));
  cluster.begin();
  cluster.run_for(kTimeout);
  EXPECT_THAT(cluster.errors(), Each(""));
}

TEST(Protocol, TrainersThatMissedEachOtherAreInStepAtTheNextUpdate) {
  for (const int early : {0, 1}) {
    Cluster cluster;
    cluster.ranks[1 - early].running = false;  // it is still training
    cluster.begin({early});
    cluster.run_for(2 * kTimeout);
    cluster.ranks[1 - early].running = true;
    cluster.begin({1 - early});
    cluster.run_for(2s);
    EXPECT_THAT(cluster.errors(), Each(HasSubstr(text("rank ", 1 - early))));
    cluster.begin();
    cluster.run_for(kTimeout);
    EXPECT_THAT(cluster.errors(), Each(""));
  }
}

TEST(Protocol, AStrayResumeIsRefused) {
  Cluster cluster;
  cluster.begin();
  cluster.run_for(kTimeout);
  cluster.ranks[3].work = [](const Order& order, Answer&) {
    return order.phase != Phase::transfer;
  };
  cluster.begin();
  cluster.run_for(kTimeout / 2);
  Member& member = cluster.ranks[2].member;
  member.hear(0, Order{.attempt = 1, .phase = Phase::resume}, cluster.now);  // from the last update
  member.hear(1, Order{.attempt = 2, .phase = Phase::resume}, cluster.now);  // from another rank
  EXPECT_EQ(cluster.ranks[2].orders.back().phase, Phase::transfer);
  EXPECT_FALSE(member.has_instruction());
}

/// One rank refuses, or dies, in one phase.
void check_mishap(int seed) {
  test::Dice dice(seed);
  Cluster cluster(seed);
  const int victim = dice.between(0, 4);
  const auto phase =
      dice.pick<Phase>({Phase::prepare, Phase::hold, Phase::pause, Phase::transfer, Phase::resume});
  const bool dies = !dice.one_in(3);
  const bool in_its_last_words = dies && dice.one_in(2);
  std::vector<bool> voted(5);
  for (int rank = 0; rank < 5; ++rank) {
    cluster.ranks[rank].work = [&, rank](const Order& order, Answer& answer) {
      if (rank == victim && order.phase == phase) {
        cluster.ranks[rank].running = !dies;
        answer.fault = dies ? std::nullopt
                            : std::optional(Fault{Fault::Kind::hook, rank, text("rank ", rank)});
        if (dies && !in_its_last_words) {
          return false;
        }
      }
      voted[rank] = voted[rank] || (order.phase == Phase::transfer && !answer.fault);
      EXPECT_TRUE(order.phase != Phase::resume || std::ranges::count(voted, true) == 5);
      return true;
    };
  }
  cluster.begin();
  cluster.run_for(kTimeout + 4s);

  const bool committed = std::ranges::any_of(cluster.ranks, &Cluster::Rank::resumed);
  const bool touched = std::ranges::any_of(cluster.ranks, [](const Cluster::Rank& rank) {
    return !rank.orders.empty() && rank.orders.back().phase >= Phase::transfer;
  });
  for (const Cluster::Rank& rank : cluster.ranks) {
    if (!rank.running) {
      continue;
    }
    ASSERT_EQ(rank.outcomes.size(), 1);
    const Outcome& outcome = rank.outcomes.front();
    EXPECT_TRUE(outcome.fault ? outcome.fault->rank == victim : rank.resumed());
    EXPECT_TRUE(!touched || outcome.reached >= Phase::transfer);
    EXPECT_TRUE(!committed || rank.resumed() || outcome.fault->kind == Fault::Kind::in_doubt);
    EXPECT_TRUE(dies || (outcome.fault && outcome.all_answered));
  }
}

TEST(Protocol, AfterAnyMishapAllEndInTimeAndNobodyResumesWithoutEveryVote) {
  for (int seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    check_mishap(seed);
  }
}

}  // namespace
}  // namespace weightcast::protocol
