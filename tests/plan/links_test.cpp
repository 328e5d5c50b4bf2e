#include "plan/links.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "plan/cluster.hpp"
#include "plan/rank_schedule.hpp"
#include "plan/scenario.hpp"

namespace weightcast::test {
namespace {

using plan::Link;
using plan::Links;

TEST(Links, AreThoseThatARanksRoundsUse) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    Scenario scenario = random_scenario(dice);
    share_rings(scenario, dice);
    const plan::Roster roster = roster_of(scenario);
    const plan::Plan plan = make_plan(roster, scenario.options);
    for (int rank = 0; rank < std::ssize(roster.nodes()); ++rank) {
      const plan::RankSchedule schedule = make_schedule(roster, plan, rank, 8);
      Links used;
      for (const plan::RankSchedule::Round& round : schedule.rounds) {
        for (const plan::Hop& hop : round.hops) {
          used.insert({hop.kind, hop.peer});
        }
      }
      int roots = 0;
      std::erase_if(used, [&](Link it) { return it.kind == Link::Kind::broadcast && ++roots > 2; });
      EXPECT_EQ(schedule.links, used);
    }
  }
}

/// Each rank's handshake, if all ranks send to all others.
std::vector<std::vector<std::vector<Link>>> all_to_all(int ranks, std::size_t largest) {
  std::vector<std::vector<std::vector<Link>>> rounds;
  for (int rank = 0; rank < ranks; ++rank) {
    Links links;
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank) {
        links.insert({{Link::Kind::send, peer}, {Link::Kind::receive, peer}});
      }
    }
    rounds.push_back(handshake_rounds(links, rank, largest));
  }
  return rounds;
}

TEST(Links, AHandshakeThatIsOverTheLimitIsSplitAlikeAtBothEnds) {
  constexpr int kRanks = 27;
  constexpr std::size_t kLargest = 8;
  const auto rounds = all_to_all(kRanks, kLargest);
  // The round of a link is a function of its two ranks. Rounds in one global order cannot deadlock.
  for (int rank = 0; rank < kRanks; ++rank) {
    std::size_t links = 0;
    int previous = -1;
    for (const std::vector<Link>& round : rounds[rank]) {
      EXPECT_LE(round.size(), kLargest);
      const auto number_of = [&](const Link& link) { return (rank ^ link.peer) / 4; };
      EXPECT_EQ(std::ranges::count(round, number_of(round.front()), number_of), round.size());
      EXPECT_LT(std::exchange(previous, number_of(round.front())), number_of(round.front()));
      links += round.size();
    }
    EXPECT_EQ(links, 2 * (kRanks - 1));
  }
}

TEST(Links, NcclsBuffersAreForEachPeerOnTheNodeAndSharedByTheRest) {
  const auto mebibytes = [](int ranks_per_node, const Links& links) {
    plan::Roster roster(nodes_of(8, ranks_per_node), std::vector<int>(8));
    roster.add(plan::Side::rollout, {}, {0, 1, 2, 3, 4, 5, 6, 7});
    return count_nccl_bytes(roster, links, 0) >> 20;
  };
  using enum Link::Kind;
  EXPECT_EQ(mebibytes(8, {}), 0);
  EXPECT_EQ(mebibytes(8, {{receive, 1}, {receive, 2}, {send, 3}}), 160 + 160 + 32);
  constexpr int kForPxn = 4 * 32;
  EXPECT_EQ(mebibytes(4, {{receive, 1}, {receive, 2}, {send, 3}}), 80 + 80 + 16 + kForPxn);
  EXPECT_EQ(mebibytes(4, {{receive, 4}, {receive, 5}, {receive, 6}, {send, 7}}), 32 + kForPxn);
  EXPECT_EQ(mebibytes(8, {{broadcast, 0}, {broadcast, 1}}), 192);
}

}  // namespace
}  // namespace weightcast::test
