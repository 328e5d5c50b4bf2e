// Updates that finish without some engines.
#include <map>

#include "support/gpu.hpp"
#include "update/engines.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
using commit::Phase;
using testing::HasSubstr;

struct Freezes {
  const char* name;
  Mode mode;
  Schedule schedule;
  bool share_rings;
  std::map<int, Phase> ranks;
};

void PrintTo(const Freezes& freezes, std::ostream* out) { *out << freezes.name; }

class Frozen : public Engines, public testing::WithParamInterface<Freezes> {};

// Rank 1 is the first relay, and rank 2 lends its ring to rank 3 as rank 4 does to rank 5.
INSTANTIATE_TEST_SUITE_P(Phases, Frozen,
                         testing::Values(Freezes{"ExchangeAndTransfer",
                                                 Mode::in_place,
                                                 Schedule::relay,
                                                 false,
                                                 {{2, Phase::exchange}, {1, Phase::transfer}}},
                                         Freezes{"ConnectAndHandshake",
                                                 Mode::in_place,
                                                 Schedule::relay,
                                                 false,
                                                 {{2, Phase::connect}, {1, Phase::handshake}}},
                                         Freezes{"HoldAndResume",
                                                 Mode::in_place,
                                                 Schedule::broadcast,
                                                 false,
                                                 {{1, Phase::hold}, {3, Phase::resume}}},
                                         Freezes{"PauseAndALenderInTransfer",
                                                 Mode::in_place,
                                                 Schedule::relay,
                                                 true,
                                                 {{1, Phase::pause}, {4, Phase::transfer}}},
                                         Freezes{"StagedTransferAndPause",
                                                 Mode::staged,
                                                 Schedule::broadcast,
                                                 true,
                                                 {{5, Phase::transfer}, {2, Phase::pause}}},
                                         Freezes{"StagedHoldAndResume",
                                                 Mode::staged,
                                                 Schedule::relay,
                                                 false,
                                                 {{3, Phase::hold}, {1, Phase::resume}}}),
                         testing::PrintToStringParamName());

TEST_P(Frozen, TwoEnginesAreDroppedInOneUpdateAndCannotDisturbTheRest) {
  const Freezes& freezes = GetParam();
  peer.options.min_engines = 2;
  peer.options.mode = freezes.mode;
  peer.options.schedule = freezes.schedule;
  peer.options.share_rings = freezes.share_rings;
  share_device(freezes.share_rings ? rank() / 2 : rank());
  start();
  peer.broadcaster->release();  // so that there is an `exchange` phase
  std::set<int> culprits;
  for (const auto& [culprit, phase] : freezes.ranks) {
    culprits.insert(culprit);
    if (culprit == rank()) {
      freeze_at(phase);
    }
  }
  const Report report = update_without(culprits, 2);
  for (const DroppedEngine& engine : report.dropped) {
    const int culprit = freezes.ranks.contains(engine.ranks[0]) ? engine.ranks[0] : engine.ranks[1];
    EXPECT_THAT(engine.reason,
                HasSubstr(text("rank ", culprit, " on host", culprit / 2, " did not answer while ",
                               doing(freezes.ranks.at(culprit)))));
  }
}

class Dropping : public Engines {
 protected:
  Dropping() { peer.options.min_engines = 3; }
};

TEST_F(Dropping, ALateEngineIsDroppedWhole) {
  start();
  if (rank() == 3) {
    barrier();
  }
  const Report report = update_without({3}, 2);
  EXPECT_TRUE(rank() != 0 || reason_in(report).starts_with("rank 3 on host1 did not answer"));
}

TEST_F(Dropping, AStreamIsReadAgainWithoutTheStuckRelay) {
  Version streamed = 0;
  int opened = 0;
  int finished = 0;
  const auto read = [&, next = 0]() mutable -> std::optional<Stream::Item> {
    if (next == kLayers) {
      ++finished;
      return std::nullopt;
    }
    const LocalTensor tensor = layer(next++);
    return Stream::Item(tensor.spec.name, cold_load(tensor, streamed));
  };
  if (rank() == 0) {
    peer.trainer = {.stream = Stream{.open = [&] { return ++opened, read; }},
                    .source_ready = [&](Version version) { streamed = version; }};
  }
  peer.options.max_open_bytes = kLayerBytes;
  start();
  if (rank() == 1) {
    stick_in_a_layout();
  }
  const Report report = update_without({1}, 2);
  EXPECT_TRUE(rank() != 0 || reason_in(report).starts_with("rank 1 on host0 made no progress"));
  EXPECT_EQ(opened, finished);
}

TEST_F(Dropping, AnAsynchronousUpdateKeepsItsSourceWhileItMayStartOver) {
  peer.options.mode = Mode::staged;
  start();
  if (rank() == 4) {
    freeze_at(Phase::pause);
  }
  if (rank() > 0) {
    update_without({4}, 2);
    return;
  }
  peer.write_sources(2);
  const PendingUpdate pending = peer.broadcaster->update_async(2);
  pending.wait_source_free();
  peer.write_sources(99);
  expect_dropped(pending.result(), {14});
  barrier();
  peer.write_sources(2);
  expect_calm(2, 3);
}

TEST_F(Dropping, AnEngineThatHasGoneIsDroppedUnlessTooFewWouldBeLeft) {
  peer.options.timeout = 20s;
  start();
  for (const int leaver : {1, 4}) {
    if (rank() == leaver) {
      peer.broadcaster.reset();
    }
    barrier();
    if (!peer.broadcaster) {
      continue;
    }
    if (leaver == 1) {
      expect_dropped(peer.update(2, {{"layer*"}}), {11});
    } else {
      EXPECT_THAT([&] { peer.update(3); }, throws<LostRankError>("rank 4 on host2 has left"));
    }
    EXPECT_TRUE(peer.serves(2));
  }
}

TEST_F(Dropping, AnEnginesOwnErrorFailsTheUpdateAndDropsNobody) {
  start();
  if (rank() == 4) {
    layouts.back()->before_post_process = [] { throw std::runtime_error("a NaN"); };
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<HookError>("rank 4", "a NaN"));
  if (rank() == 4) {
    layouts.back()->before_post_process = {};
  }
  expect_dropped(peer.update(3), {});
  EXPECT_TRUE(peer.serves(3));
}

TEST_F(Dropping, AnEngineThatSharesARankWithTheTrainerCannotBeDropped) {
  if (rank() == 1) {
    peer.offer(layer(0));
  }
  start();
  if (rank() == 1) {
    peer.broadcaster.reset();
  }
  barrier();
  if (rank() != 1) {
    EXPECT_THAT([&] { peer.update(2); }, throws<LostRankError>("rank 1 on host0 has left"));
    EXPECT_TRUE(peer.serves(1));
  }
}

using Leaving = Engines;

TEST_F(Leaving, TakesTheWholeEngineAndNeedsNoMinimum) {
  peer.options.timeout = 20s;
  start();
  if (rank() == 2) {
    peer.broadcaster->leave();
    expect_retired();
  }
  barrier();
  if (rank() == 2) {
    barrier();
    return;
  }
  const Report report = update_without({2}, 2);
  EXPECT_TRUE(rank() != 0 || reason_in(report).starts_with("rank 2 on host1 has left"));
}

TEST_F(Leaving, TheTrainerEndsTheJobAndEnginesServeOn) {
  start();
  if (rank() == 0) {
    peer.broadcaster->leave();
    EXPECT_THAT([&] { peer.update(2); }, throws<UsageError>("leave()"));
  } else {
    EXPECT_FALSE(peer.broadcaster->receive());
    EXPECT_TRUE(peer.serves(1));
  }
}

}  // namespace
}  // namespace weightcast::test
