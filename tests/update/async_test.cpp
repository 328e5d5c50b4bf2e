// Updates that overlap training.
#include <gtest/gtest.h>

#include <limits>
#include <thread>
#include <tuple>

#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "update/four_layers.hpp"

namespace weightcast::test {
namespace {

using Async = EitherMode;
INSTANTIATE_TEST_SUITE_P(Modes, Async, kModes, name_mode);

TEST_P(Async, TheShardsMayChangeOnceTheSourceIsFreeThoughTheUpdateGoesOn) {
  if (rank() == 0) {
    peer.trainer->source_ready = [&, caller = std::this_thread::get_id()](Version version) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      peer.write_sources(version);
    };
  } else {
    peer.rollout->resume = [](Version) { barrier(); };
  }
  peer.connect();
  for (const Version version : {1, 2}) {
    if (rank() > 0) {
      peer.update(version);
      EXPECT_TRUE(peer.serves(version));
      continue;
    }
    const PendingUpdate pending = peer.broadcaster->update_async(version);
    const Seconds nan(std::numeric_limits<double>::quiet_NaN());
    EXPECT_THAT([&] { std::ignore = pending.wait_source_free(nan); }, throws<UsageError>("NaN"));
    pending.wait_source_free();
    peer.write_sources(99);
    EXPECT_TRUE(pending.source_free());
    EXPECT_FALSE(pending.done());
    barrier();
    EXPECT_EQ(pending.result().version, version);
  }
  EXPECT_EQ(peer.tap->unchanging_sends, 0)
      << "the kernel would read those after the source is free";
}

TEST_P(Async, ASecondCallIsRefusedAndTheFirstGoesOn) {
  start();
  if (rank() > 0) {
    barrier();
    peer.update(2);
  } else {
    peer.write_sources(2);
    const PendingUpdate pending = peer.broadcaster->update_async(2, {"layer3"});
    EXPECT_THROW(std::ignore = peer.broadcaster->update_async(3), UsageError);
    EXPECT_THROW(peer.broadcaster->update(3), UsageError);
    EXPECT_THROW(peer.broadcaster->check(), UsageError);
    EXPECT_FALSE(pending.source_free());
    barrier();
    EXPECT_EQ(pending.result().version, 2);
  }
  EXPECT_TRUE(peer.holds([](const Part& part) { return part.tensor.name == "layer3" ? 2 : 1; }));
  peer.update(4);  // as soon as the report is ready
  EXPECT_TRUE(peer.serves(4));
}

TEST_P(Async, ErrorsOfEitherEndComeWithTheReportAndFreeTheSource) {
  std::optional<int> failing;
  const auto hook = [&](auto... /*unused*/) {
    if (failing == rank()) {
      throw std::runtime_error("no luck");
    }
  };
  third->before_post_process = hook;
  if (rank() == 0) {
    peer.trainer->source_ready = hook;
  }
  start();
  const auto update = [&] {
    if (rank() > 0) {
      return peer.update(2);
    }
    const PendingUpdate pending = peer.broadcaster->update_async(2);
    pending.wait_source_free();
    return pending.result();
  };
  for (const int culprit : {0, 1}) {
    failing = culprit;
    EXPECT_THAT(update, throws<HookError>(text("rank ", culprit), "no luck"));
  }
  failing.reset();
  expect_nothing_published();
}

TEST_P(Async, AFailureThatNobodyAsksAboutIsLogged) {
  if (rank() == 0) {
    peer.trainer->source_ready = [](Version) { throw std::runtime_error("no\x1b luck"); };
  }
  peer.connect();
  if (rank() > 0) {
    EXPECT_THROW(peer.update(1), HookError);
    return;
  }
  testing::internal::CaptureStderr();
  std::ignore = peer.broadcaster->update_async(1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::ContainsRegex(R"(nobody asked for its result.*no\\x1b luck)"));
}

TEST_P(Async, AStreamOrAnEngineCannotSend) {
  if (rank() == 0) {
    const auto open = [] {
      return [next = 0]() mutable -> std::optional<Stream::Item> {
        const LocalTensor tensor = layer(next++);
        return next > 4 ? std::nullopt
                        : std::optional(Stream::Item(tensor.spec.name, cold_load(tensor, 1)));
      };
    };
    peer.trainer = {.stream = Stream{.open = open}};
  }
  peer.connect();
  EXPECT_THAT([&] { std::ignore = peer.broadcaster->update_async(1); },
              throws<UsageError>(rank() == 0 ? "tream" : "trainer rank"));
  peer.update(1);
  EXPECT_TRUE(peer.serves(1));
}

TEST_P(Async, NcclOverlapsOtherWorkOnlyIfItIsAskedForByName) {
  peer.options.transport = Transport::automatic;
  peer.connect();
  const bool is_nccl = peer.broadcaster->transport() == Transport::nccl;
  EXPECT_EQ(is_nccl, has_gpu() && GetParam() == Mode::in_place);
  if (rank() > 0) {
    peer.update(1);
  } else if (is_nccl) {
    EXPECT_THAT([&] { std::ignore = peer.broadcaster->update_async(1); },
                throws<UsageError>("NCCL"));
    peer.update(1);
  } else {
    peer.write_sources(1);
    EXPECT_EQ(peer.broadcaster->update_async(1).result().version, 1);
  }
  EXPECT_TRUE(peer.serves(1));
}

}  // namespace
}  // namespace weightcast::test
