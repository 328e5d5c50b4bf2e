// What the reports and the trace of an update say.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "support/gpu.hpp"
#include "update/engines.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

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
  } else if (rank() > 2) {
    // On a GPU, these ranks then wait for rank 2 inside a CUDA call.
    for (const auto& layout : layouts) {
      layout->before_post_process = synchronize;
    }
  }
  const Report report = peer.update(2);
  const auto& [prepare, drain, transfer, resume] = report.phases;
  EXPECT_EQ(report.slowest_rank, 2);
  // On a GPU, the layout may begin while its stream still waits for the round.
  EXPECT_GE(report.slowest_seconds, has_gpu() ? 0.3 : 0.6);
  EXPECT_LE(report.slowest_seconds, report.seconds);
  EXPECT_GE(transfer, 0.6);
  EXPECT_GT(std::min({prepare, drain, resume}), 0);
  EXPECT_NEAR(prepare + drain + transfer + resume, report.seconds, 1e-6);
  EXPECT_EQ(report.bytes_received_max, kLayers * kLayerBytes);
  EXPECT_EQ(report.buckets, 2 * kLayers);
  expect_dropped(report, {});
}

TEST_P(Reports, NameTheRankWithTheSlowKernel) {
  start();
  if (rank() == 2) {
    layouts.front()->before_post_process = [] { enqueue(600ms, [] {}); };
  }
  EXPECT_EQ(peer.update(2).slowest_rank, 2);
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
