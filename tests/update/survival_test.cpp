// Updates that finish without some engines, and what the reports and the trace say. Rank 0 is the
// trainer. Ranks 2 and 3 are one engine, and each other rank is one by itself.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
using commit::Phase;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kLayers = 4;
constexpr std::int64_t kLayerBytes = 128 << 10;

LocalTensor layer(int index) {
  return local({text("layer", index), DType::float32, {2, kLayerBytes / 8}});
}

/// Engines are numbered from 10, so that no number is mistaken for a rank.
int engine_of(int member) { return 10 + (member == 3 ? 2 : member); }

class Engines : public testing::Test {
 protected:
  Engines() {
    peer.options.bucket_bytes = kLayerBytes / 2;
    peer.options.ring_slots = 2;
    peer.options.timeout = 2s;
    peer.tap->host = text("host", rank() / 2);
    for (int index = 0; index < kLayers; ++index) {
      if (rank() == 0) {
        peer.offer(layer(index), {}, index == 0);
      } else if (index == 0) {
        peer.want(layer(index), {}, true);
      } else {
        layouts.push_back(peer.want_reversed(layer(index)));
      }
    }
    if (peer.rollout) {
      peer.rollout->engine = engine_of(rank());
    }
  }

  void start() {
    peer.connect();
    peer.update(1);
  }

  /// Sends a version that must go on without the engines of the `culprits`, who wait in a barrier
  /// meanwhile. The next update and a check must not mind that they have come back to life.
  Report update_without(const std::set<int>& culprits, Version version) {
    std::set<int> lost;
    std::ranges::transform(culprits, std::inserter(lost, lost.end()), engine_of);
    const bool is_lost = lost.contains(engine_of(rank()));
    Report report;
    if (is_lost) {
      EXPECT_THAT([&] { peer.update(version); },
                  throws<DroppedError>(text("without rank ", rank())));
      expect_retired();
    } else {
      report = peer.update(version);
      EXPECT_TRUE(peer.serves(version));
    }
    if (!culprits.contains(rank())) {
      barrier();
    }
    if (!is_lost) {
      expect_dropped(report, lost);
      expect_calm(version, report.engines);
    }
    return report;
  }

  static void expect_dropped(const Report& report, const std::set<int>& engines) {
    std::set<int> dropped;
    for (const DroppedEngine& engine : report.dropped) {
      dropped.insert(engine.engine.value());
      EXPECT_EQ(engine.ranks, engine.engine == 12 ? std::vector({2, 3})
                                                  : std::vector{engine.engine.value() - 10});
    }
    EXPECT_EQ(dropped, engines);
    EXPECT_EQ(report.engines, size() - 2 - std::ssize(engines));
  }

  void expect_calm(Version version, int engines) {
    EXPECT_NO_THROW(peer.check());
    const Report next = peer.update(version + 1);
    EXPECT_TRUE(next.dropped.empty());
    EXPECT_EQ(next.engines, engines);
    EXPECT_TRUE(peer.serves(version + 1));
  }

  void expect_retired() {
    EXPECT_THROW(std::ignore = peer.broadcaster->gate().enter(), ClosedError);
    EXPECT_FALSE(peer.broadcaster->receive());
  }

  /// This rank falls silent as it gets that order, and carries it out after the next barrier.
  void freeze_at(Phase phase) const {
    peer.tap->loses = [phase, thawed = false](const Bytes& message) mutable {
      if (!thawed && orders(message, phase)) {
        thawed = true;
        barrier();
      }
      return false;
    };
  }

  /// Its heartbeats go on.
  void stick_in_a_layout() const {
    layouts.front()->before_post_process = [stuck = true]() mutable {
      if (std::exchange(stuck, false)) {
        barrier();
      }
    };
  }

  static std::string reason_in(const Report& report) {
    return report.dropped.empty() ? "" : report.dropped.front().reason;
  }

  Peer peer;
  std::vector<std::shared_ptr<Reversed>> layouts;
};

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

class Reports : public Engines, public testing::WithParamInterface<Mode> {
 protected:
  Reports() {
    peer.options.mode = GetParam();
    peer.options.timeout = 20s;
  }
};
INSTANTIATE_TEST_SUITE_P(Modes, Reports, kModes, name_mode);

TEST_P(Reports, NameTheRankWithTheSlowLayoutAndNotThoseThatWaitForIt) {
  start();
  if (rank() == 2) {
    layouts.front()->before_post_process = [] { std::this_thread::sleep_for(600ms); };
  }
  const Report report = peer.update(2);
  const auto& [prepare, drain, transfer, resume] = report.phases;
  EXPECT_EQ(report.slowest_rank, 2);
  EXPECT_GE(report.slowest_seconds, 0.6);
  EXPECT_LE(report.slowest_seconds, report.seconds);
  EXPECT_GE(transfer, 0.6);
  EXPECT_GT(std::min({prepare, drain, resume}), 0);
  EXPECT_NEAR(prepare + drain + transfer + resume, report.seconds, 1e-6);
  EXPECT_EQ(report.bytes_received_max, kLayers * kLayerBytes);
  EXPECT_EQ(report.buckets, 2 * kLayers);
  expect_dropped(report, {});
}

/// The events of a trace, by the name of their process.
std::map<std::string, std::vector<nlohmann::json>> read_trace(const std::string& path) {
  const nlohmann::json events = nlohmann::json::parse(std::ifstream(path)).at("traceEvents");
  std::map<int, std::string> names;
  std::map<std::string, std::vector<nlohmann::json>> spans;
  for (const nlohmann::json& event : events) {
    if (event.at("ph") == "M") {
      names[event.at("pid")] = event.at("args").at("name");
    } else {
      spans[names.at(event.at("pid"))].push_back(event);
    }
  }
  return spans;
}

/// Each span, in the file's order, lies within the open ones or after them.
void expect_nesting(const std::vector<nlohmann::json>& spans) {
  std::vector<std::int64_t> ends;
  std::int64_t last_begin = 0;
  for (const nlohmann::json& span : spans) {
    const std::int64_t begin = span.at("ts");
    const std::int64_t end = begin + span.at("dur").get<std::int64_t>();
    std::erase_if(ends, [&](std::int64_t it) { return it <= begin; });
    EXPECT_LE(std::exchange(last_begin, begin), begin) << span;
    EXPECT_TRUE(begin <= end && (ends.empty() || end <= ends.back())) << span;
    ends.push_back(end);
  }
}

std::int64_t bytes_in(const std::vector<nlohmann::json>& spans, const std::string& name) {
  std::int64_t bytes = 0;
  for (const nlohmann::json& span : spans) {
    bytes += span.at("name") == name ? span.at("args").at("bytes").get<std::int64_t>() : 0;
  }
  return bytes;
}

TEST_P(Reports, TheTraceIsWholeAfterEachAttemptAndHasEveryRank) {
  const std::string path = text(testing::TempDir(), "weightcast-trace-", getpid(), ".json");
  peer.options.trace = path;
  start();
  if (rank() == 0) {
    const auto trace = read_trace(path);
    EXPECT_EQ(trace.size(), size() + 1);
    EXPECT_EQ(bytes_in(trace.at("rank 0 on host0: trainer"), "pack"), kLayers * kLayerBytes);
    for (const char* work : {"restore", "unpack", "post-process"}) {
      EXPECT_EQ(bytes_in(trace.at("rank 3 on host1: engine 12"), work), kLayers * kLayerBytes);
    }
  }

  peer.check();
  if (rank() == 4) {
    layouts.back()->before_post_process = [] { throw std::runtime_error("a \"quote\"\n\xFF"); };
  }
  EXPECT_THROW(peer.update(2), HookError);
  EXPECT_EQ(std::filesystem::exists(path), rank() == 0);
  if (rank() == 0) {
    const auto trace = read_trace(path);
    std::vector<std::string> attempts;
    for (const nlohmann::json& span : trace.at("updates")) {
      attempts.push_back(span.at("name"));
    }
    EXPECT_THAT(attempts, ElementsAre("update 1", "check", "update 2"));
    EXPECT_THAT(trace.at("updates").back().at("args").value("fault", ""),
                HasSubstr("a \"quote\"\n\uFFFD"));
    for (const auto& [process, spans] : trace) {
      expect_nesting(spans);
    }
    std::filesystem::remove(path);
  }
}

TEST_P(Reports, ATraceThatCannotBeWrittenIsRefusedAtOnce) {
  peer.options.trace = testing::TempDir() + "no such folder/trace.json";
  EXPECT_THAT([&] { peer.connect(); }, throws<UsageError>("no such folder", "No such file"));
}

}  // namespace
}  // namespace weightcast::test
