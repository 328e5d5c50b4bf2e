// Whole updates on the double, against what CUDA and NCCL do to a program that shares its GPU: the
// context's lock, lazy connections, torch's cache, graph capture and a busy default stream.
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <thread>

#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "support/gpu_double/control.hpp"
#include "update/four_layers.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
using commit::Phase;
namespace gpu = gpu_double;

constexpr std::int64_t kMebibyte = 1 << 20;

class GpuHazard : public EitherMode {
 protected:
  /// Both sides take the update on threads of the library's. `meanwhile` runs on the trainer.
  void update_in_background(Version version,
                            const std::function<void(const PendingUpdate&)>& meanwhile = {}) {
    if (rank() == 0) {
      peer.write_sources(version);
      const PendingUpdate pending = peer.broadcaster->update_async(version);
      if (meanwhile) {
        meanwhile(pending);
      }
      EXPECT_NO_THROW(pending.result());
    } else {
      std::promise<std::string> error;
      const std::jthread service = peer.broadcaster->serve(
          {.on_update = [&](const Report& /*report*/) { error.set_value(""); },
           .on_error = [&](const Error& failure) { error.set_value(failure.what()); }});
      EXPECT_EQ(error.get_future().get(), "");
    }
    barrier();  // or a service would take the trainer's next call too
  }

  /// `action` runs on this rank's progress thread, as each control message comes in.
  void on_message(const std::function<void(const Bytes&)>& action) const {
    peer.tap->loses = [action](const Bytes& message) { return action(message), false; };
  }
};

INSTANTIATE_TEST_SUITE_P(Modes, GpuHazard, kModes, name_mode);

/// Returns once the first launch of a kernel has returned, and fails the test if that launch had to
/// be released by force.
void launch_a_new_kernel() {
  const std::future<void> launch = std::async(std::launch::async, gpu::launch_for_the_first_time);
  if (launch.wait_for(20s) == std::future_status::timeout) {
    ADD_FAILURE() << "nobody aborted the kernel that waits for the lost rank";
    gpu::inject_async_error(ncclInternalError);
  }
}

// Rank 1 relays to rank 2, and freezes before it sends the last bucket.
TEST_P(GpuHazard, AnEngineWhoseLayoutHoldsTheContextsLockSurvivesTheLossOfItsRelay) {
  peer.options.min_engines = 1;
  peer.options.ring_slots = 4;  // so that a round has one bucket
  peer.options.timeout = 3s;
  start();
  if (rank() == 1) {
    std::atomic<bool> is_frozen = false;
    gpu::during_later("ncclSend", 3, [&] {
      is_frozen = true;
      is_frozen.wait(true);
    });
    on_message([&](const Bytes& /*message*/) {
      if (is_frozen) {
        barrier();
        is_frozen = false;
        is_frozen.notify_all();
      }
    });
    EXPECT_THROW(peer.update(2), DroppedError);
    return;
  }
  third->before_post_process = [receives = gpu::calls("ncclRecv") + 4] {
    if (gpu::calls("first launch") == 0) {
      EXPECT_TRUE(eventually([&] { return gpu::calls("ncclRecv") >= receives; }));
      std::this_thread::sleep_for(100ms);  // for the kernel to reach the stream
      launch_a_new_kernel();
    }
  };
  EXPECT_NO_THROW(EXPECT_EQ(peer.update(2).engines, 1));
  EXPECT_TRUE(peer.serves(2));
  barrier();
}

TEST_P(GpuHazard, AFailureToConnectLeavesEveryEngineServingTheOldVersion) {
  struct Obstacle {
    const char* words;
    std::function<void()> arise;
  };
  const std::vector<Obstacle> obstacles{
      {"no socket interface", [] { gpu::fail_next("bootstrap", ncclInternalError); }},
      {"No route to host", [] { gpu::fail_next("first contact", ncclSystemError); }},
      {"out of memory", [] { gpu::fill_gpu(100 * kMebibyte, 0); }}};
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    peer.options.schedule = schedule;
    start();
    for (const Obstacle& obstacle : obstacles) {
      for (int victim = 0; victim < size(); ++victim) {
        SCOPED_TRACE(text(obstacle.words, " on rank ", victim));
        peer.broadcaster->release();
        if (rank() == victim) {
          obstacle.arise();
        }
        EXPECT_THAT([&] { peer.update(2); },
                    throws<TransportError>(text("rank ", victim, " failed"), obstacle.words));
        EXPECT_TRUE(peer.serves(1));
        EXPECT_TRUE(rank() == 0 || gate().invalidations() == 1);
        gpu::fill_gpu(10'000 * kMebibyte, 0);
      }
    }
    peer.update(2);
    expect_unharmed(2);
  }
}

TEST(GpuHazardOfSubsets, APeerThatOnlyALaterUpdateNeedsIsReachedBeforeTheGateShuts) {
  Peer peer;
  if (rank() < 2) {
    peer.offer(layer(rank()), {}, true);
  } else {
    peer.want(layer(0), {}, true);
    peer.want(layer(1), {}, true);
    peer.rollout->initial_version = 0;
  }
  peer.connect();
  peer.update(1, {{"layer0"}});
  if (rank() == 1) {
    gpu::fail_next("first contact", ncclSystemError);
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<TransportError>("rank 1 failed while reaching"));
  EXPECT_TRUE(rank() < 2 || peer.broadcaster->gate().version() == 1);
  peer.update(2);
  EXPECT_TRUE(peer.serves(2));
}

TEST_P(GpuHazard, AnUpdateOnKnownLinksNeitherConnectsNorShakesHands) {
  start();
  on_message([](const Bytes& message) {
    EXPECT_FALSE(orders(message, Phase::connect) || orders(message, Phase::handshake));
  });
  peer.update(2);
  expect_unharmed(2);
}

TEST_P(GpuHazard, RanksOnNodesOfTheirOwnGetEightChannelsForEachPeer) {
  peer.tap->host = text("host", rank());
  start();
  EXPECT_EQ(gpu::last_config().nChannelsPerNetPeer, 8);
}

TEST_P(GpuHazard, FailuresToConnectAndRefusalsLeaveNoSharedRingBehind) {
  peer.options.share_rings = true;
  share_device(rank() / 2);
  start();
  const auto live_blocks = [] {
    return static_cast<std::int64_t>(gpu::calls("cudaMalloc") - gpu::calls("cudaFree"));
  };
  peer.broadcaster->release();
  const std::int64_t before = live_blocks();
  for (int attempt = 0; attempt < 3; ++attempt) {
    if (rank() == 0) {
      gpu::fail_next(attempt == 0 ? "ncclGetUniqueId" : "bootstrap", ncclInternalError);
    }
    EXPECT_THROW(peer.update(2), TransportError);
    peer.broadcaster->release();
    EXPECT_EQ(live_blocks(), before);
  }
}

TEST_P(GpuHazard, MemoryThatTorchHasCachedServesTheRingAndNccl) {
  peer.connect();
  Version version = 0;
  for (const std::int64_t free_bytes : {std::int64_t{0}, 100 * kMebibyte}) {
    peer.broadcaster->release();
    gpu::fill_gpu(free_bytes, 10'000 * kMebibyte);
    peer.update(++version);
    expect_unharmed(version);
  }
}

TEST_P(GpuHazard, ABackgroundUpdateLeavesAnotherThreadsCaptureValid) {
  for (const bool share_rings : {false, true}) {
    peer.options.share_rings = share_rings;
    share_device(share_rings ? rank() / 2 : rank());
    peer.connect();
    gpu::set_capturing(true);
    update_in_background(1);
    gpu::set_capturing(false);
    expect_unharmed(1);
  }
}

TEST_P(GpuHazard, BackgroundBucketsDoNotQueueBehindTheDefaultStream) {
  start();
  std::promise<void> release;
  const auto block_default_stream = [released = release.get_future().share()] {
    enqueue({}, [released] { released.wait(); });
  };
  on_message([&](const Bytes& message) {
    if (rank() > 0 && orders(message, Phase::transfer)) {
      block_default_stream();
    } else if (rank() > 0 &&
               orders(message, commit::Course{.mode = GetParam()}.after(Phase::transfer).value())) {
      release.set_value();
    }
  });
  update_in_background(2, [&](const PendingUpdate& pending) {
    block_default_stream();
    pending.wait_source_free();
    release.set_value();
  });
  peer.tap->loses = nullptr;
  expect_unharmed(2);
}

TEST_P(GpuHazard, ABackgroundUpdateWaitsForWhatThePauseHookLeavesOnTheDefaultStream) {
  std::atomic<bool> is_generating = false;
  if (rank() > 0) {
    peer.rollout->pause = [&] {
      is_generating = true;
      enqueue(100ms, [&] { is_generating = false; });
    };
  }
  start();
  on_message([&](const Bytes& message) {
    EXPECT_FALSE(orders(message, commit::overwriting(GetParam())) && is_generating);
  });
  update_in_background(2);
  expect_unharmed(2);
}

class GpuHazardInPlace : public FourLayers {
 protected:
  GpuHazardInPlace() : FourLayers(Mode::in_place) {}

  /// Holds up the trainer's default stream from the start of the next transfer.
  void block_stream_in_transfer(std::promise<void>& release) const {
    peer.tap->sees_sent = [released = release.get_future().share()](const Bytes& message) {
      if (orders(message, Phase::transfer)) {
        enqueue({}, [released] { released.wait(); });
      }
      return false;
    };
  }
};

TEST_F(GpuHazardInPlace, NothingIsAllocatedOrMappedOnceTheGateHasClosed) {
  const auto allocations = [] {
    return gpu::calls("cudaMalloc") + gpu::calls("cudaHostAlloc") +
           gpu::calls("cudaIpcOpenMemHandle");
  };
  std::atomic<std::size_t> before = 0;
  for (const int variant : {0, 1, 2, 3}) {
    peer.options.delta = variant % 2 == 1;
    peer.options.share_rings = variant >= 2;
    share_device(peer.options.share_rings ? rank() / 2 : rank());
    Filter& watch = rank() == 0 ? peer.tap->sees_sent : peer.tap->loses;
    watch = nullptr;
    peer.connect();
    watch = [&](const Bytes& message) {
      before = orders(message, Phase::transfer) ? allocations() : before.load();
      return false;
    };
    for (const Version version : {Version{1}, kNudged}) {
      peer.update(version);
      EXPECT_EQ(allocations(), before) << "variant " << variant << ", version " << version;
    }
  }
}

TEST_F(GpuHazardInPlace, ARoundIsLaunchedWhileItsPackIsQueued) {
  start();
  std::promise<void> release;
  if (rank() == 0) {
    block_stream_in_transfer(release);
    gpu::during_later("ncclSend", 0, [&] { release.set_value(); });
  }
  peer.update(2);
  peer.tap->sees_sent = nullptr;
  expect_unharmed(2);
}

TEST_F(GpuHazardInPlace, AnUnpackIsEnqueuedBeforeItsBytesAreSent) {
  start();
  gpu::during_later(rank() == 0 ? "ncclSend" : "cudaLaunchKernel", 0, barrier);
  peer.update(2);
  expect_unharmed(2);
}

// The engines wait for their own streams too, but only because those wait for the trainer.
TEST_F(GpuHazardInPlace, OnlyTheRankWhoseStreamIsStuckIsNamed) {
  peer.options.timeout = 1s;
  start();
  std::promise<void> release;
  if (rank() == 0) {
    block_stream_in_transfer(release);
    gpu::during_later("ncclCommAbort", 0, [&] { release.set_value(); });
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<LostRankError>("rank 0 on host made no progress"));
  peer.tap->sees_sent = nullptr;
  peer.update(2);
  expect_unharmed(2);
}

// A round has two buckets, so the stream may stick between the two of one round.
TEST(GpuHazardOfRounds, AnEngineWhoseStreamSticksInMidUpdateIsNamed) {
  Peer peer;
  peer.options.bucket_bytes = layer(0).spec.bytes();
  peer.options.timeout = 1s;
  for (int index = 0; index < 32; ++index) {
    rank() == 0 ? peer.offer(layer(index), {}, true) : peer.want(layer(index), {}, true);
  }
  peer.connect();
  for (const std::size_t unpacked : {2, 3}) {
    std::promise<void> release;
    if (is_last()) {
      gpu::during_later("cudaLaunchKernel", unpacked, [released = release.get_future().share()] {
        enqueue({}, [released] { released.wait(); });
      });
      gpu::during_later("ncclCommAbort", 0, [&] { release.set_value(); });
    }
    EXPECT_THAT([&] { peer.update(1); }, throws<LostRankError>("rank 2 on host made no progress"));
  }
  peer.update(2);
  EXPECT_TRUE(peer.serves(2));
}

TEST(GpuCost, ASteadyBucketIsOneLaunchAndNoCopy) {
  struct Calls {
    std::size_t launches = gpu::calls("cudaLaunchKernel");
    std::size_t copies = gpu::calls("cudaMemcpyAsync");
  };
  const auto cost_of_an_update = [](int buckets) {
    Peer peer;
    peer.options.bucket_bytes = layer(0).spec.bytes();
    for (int index = 0; index < buckets; ++index) {
      if (rank() == 0) {
        peer.offer(layer(index), {}, true);
      } else {
        peer.want(layer(index), {}, true);
      }
    }
    peer.connect();
    peer.update(1);
    const Calls before;
    peer.update(2);
    const Calls after;
    EXPECT_TRUE(peer.serves(2));
    return Calls{after.launches - before.launches, after.copies - before.copies};
  };
  const Calls few = cost_of_an_update(2);
  const Calls many = cost_of_an_update(12);
  EXPECT_EQ(many.launches - few.launches, 10);
  EXPECT_EQ(many.copies, few.copies);
  EXPECT_LE(many.copies, 4) << "two for the sums of the trainer's scan, and two for the buckets'";
}

}  // namespace
}  // namespace weightcast::test
