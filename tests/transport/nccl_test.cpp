// The NCCL transport under faults, on the double, which fails a test that breaks one of its rules.
#include <gmock/gmock.h>

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>

#include "base/failure.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "support/gpu_double/control.hpp"
#include "transport/wire.hpp"

namespace weightcast::transport {
namespace {

namespace gpu = test::gpu_double;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Nccl : public Wire {
 protected:
  /// Makes first contact too, so that a later round gets as far as its kernel.
  void warm_up() {
    connect();
    expect_ring_works(0);
    test::barrier();
  }

  /// Returns once a kernel is on the stream that waits for a send which never comes.
  void spin_on(Buffer buffer) {
    const std::size_t recorded = gpu::calls("cudaEventRecord");
    connection_->post({receive(previous_, buffer)});
    EXPECT_TRUE(test::eventually([&] { return gpu::calls("cudaEventRecord") > recorded; }));
  }

  /// Has another thread take the context's lock, which it holds until the kernels have ended.
  [[nodiscard]] static std::future<void> lock_context() {
    std::future<void> launch = std::async(std::launch::async, gpu::launch_for_the_first_time);
    EXPECT_TRUE(test::eventually([] { return gpu::calls("first launch") > 0; }));
    return launch;
  }

  void expect_failure(const std::string& words) {
    EXPECT_THAT([&] { poll(1); }, ThrowsMessage<Failure>(HasSubstr(words)));
  }

  void abort_and_recover() {
    test::barrier();
    EXPECT_TRUE(abort().expired());
    connect();
    expect_ring_works(1);
  }
};

TEST_F(Nccl, AnIdleConnectionIsFinalizedAndDestroyed) {
  warm_up();
  connection_.reset();
  EXPECT_EQ(gpu::calls("ncclCommDestroy"), 1);
  EXPECT_EQ(gpu::calls("ncclCommAbort"), 0);
}

TEST_F(Nccl, AFinalizationThatNeverEndsIsAborted) {
  warm_up();
  gpu::fail_next("ncclCommFinalize", ncclInProgress);
  connection_.reset();
  EXPECT_EQ(gpu::calls("ncclCommAbort"), 1);
}

TEST_F(Nccl, AnErrorWhileIdleTurnsTheShutdownIntoAnAbort) {
  warm_up();
  gpu::inject_async_error(ncclSystemError);
  connection_.reset();
  EXPECT_EQ(gpu::calls("ncclCommFinalize"), 0);
  EXPECT_EQ(gpu::calls("ncclCommAbort"), 1);
}

TEST_F(Nccl, AKernelThatExitsOnAnErrorDoesNotCompleteItsRound) {
  warm_up();
  spin_on(blank(64));
  gpu::during_later("cudaEventQuery", 0, [] {
    gpu::inject_async_error(ncclSystemError);
    gpu::launch_for_the_first_time();  // so the kernel is gone, and its event is done
  });
  expect_failure("running a round");
  abort_and_recover();
}

TEST_F(Nccl, APeersDeathIsAFailure) {
  warm_up();
  if (rank_ == 0) {
    gpu::drop_connections();
  } else if (rank_ == 1) {
    connection_->post({receive(0, blank(64))});
    expect_failure("remote process exited");
  }
  abort_and_recover();
}

TEST_F(Nccl, AnyFailedCallIsAFailureThatLeavesNoGroupOpen) {
  for (const char* function :
       {"ncclSend", "ncclRecv", "ncclGroupEnd", "ncclCommGetAsyncError", "cudaEventRecord"}) {
    SCOPED_TRACE(function);
    warm_up();
    const Round round{send(next_, blank(64)), receive(previous_, blank(64))};
    gpu::fail_next(function, ncclInvalidArgument);
    connection_->post(round);
    expect_failure("failed while");
    abort_and_recover();
  }
}

TEST_F(Nccl, AFailedStartIsAFailure) {
  gpu::fail_next("ncclCommInitRankConfig", ncclSystemError);
  connect();
  expect_failure("connecting");
}

TEST_F(Nccl, AFailureQuotesNcclsWarning) {
  gpu::fail_next("bootstrap", ncclInternalError);
  connect();
  expect_failure("no socket interface found");
}

TEST_F(Nccl, EachPeerGetsTheChannelsThatWereChosenAndTheirNumberIsBounded) {
  connector_ = nccl_connector(gpu::kGpu, rank_, size_, 8);
  warm_up();
  const ncclConfig_t config = gpu::last_config();
  EXPECT_EQ(config.nChannelsPerNetPeer, 8);
  EXPECT_EQ(config.minCTAs, 8);
  EXPECT_EQ(config.maxCTAs, 16);
}

TEST_F(Nccl, ARoundThatDeltasHaveEmptiedMakesNoGroup) {
  warm_up();
  const std::size_t groups = gpu::calls("ncclGroupEnd");
  connection_->post({send(next_, {})});
  EXPECT_EQ(poll(1), 1);
  EXPECT_EQ(gpu::calls("ncclGroupEnd"), groups);
}

// A poll or an abort that called CUDA would never return, and the run would time out.
TEST_F(Nccl, PollingAndAbortingGoOnWhileAnotherThreadHoldsTheContextsLock) {
  warm_up();
  spin_on(blank(64));
  const std::future<void> launch = lock_context();
  EXPECT_EQ(poll(1, std::chrono::milliseconds(20)), 0);
  abort_and_recover();
  launch.wait();
}

TEST_F(Nccl, AThreadThatIsStuckInsideNcclIsFreedByARevokeBeforeTheAbort) {
  warm_up();
  const Buffer out = blank(64);
  spin_on(blank(64));
  std::promise<std::future<void>> launch;
  gpu::during_later("ncclSend", 0, [&] { launch.set_value(lock_context()); });
  connection_->post({send(previous_, out)});
  const std::future<void> launched = launch.get_future().get();
  test::barrier();
  const std::weak_ptr<void> lent = abort();
  launched.wait();
  EXPECT_TRUE(test::eventually([&] { return lent.expired(); }));
  EXPECT_EQ(gpu::calls("ncclCommRevoke"), 1);
  EXPECT_EQ(gpu::calls("ncclCommAbort"), 1);
}

TEST_F(Nccl, AbortReturnsWhileTheGpuIsStuckAndReleasesTheBuffersLater) {
  warm_up();
  std::promise<void> release;
  test::enqueue({}, [released = release.get_future().share()] { released.wait(); });
  const std::weak_ptr<void> lent = abort();
  EXPECT_FALSE(lent.expired());
  const std::size_t streams = gpu::calls("cudaStreamDestroy");
  release.set_value();
  EXPECT_TRUE(test::eventually([&] { return gpu::calls("cudaStreamDestroy") > streams; }));
  EXPECT_TRUE(lent.expired());
}

TEST_F(Nccl, AFailedAbortKeepsTheBuffers) {
  warm_up();
  gpu::fail_next("ncclCommAbort", ncclSystemError);
  EXPECT_FALSE(abort().expired());
}

TEST_F(Nccl, AnEnvironmentThatForcesBlockingIsRefused) {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  EXPECT_THAT([&] { (void)nccl_connector(gpu::kGpu, rank_, size_); },
              ThrowsMessage<UsageError>(HasSubstr("NCCL_COMM_BLOCKING=1")));
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  EXPECT_NO_THROW((void)nccl_connector(gpu::kGpu, rank_, size_));
  unsetenv("NCCL_COMM_BLOCKING");
}

TEST_F(Nccl, SettingsInNcclsOwnFileCountUnlessTheEnvironmentHasThem) {
  const auto file = std::filesystem::temp_directory_path() / text("nccl-", getpid(), ".conf");
  std::ofstream(file) << "#NCCL_CUMEM_ENABLE=1\nNCCL_CUMEM_ENABLE=0\r\nNCCL_COMM_BLOCKING=1";
  setenv("NCCL_CONF_FILE", file.c_str(), 1);
  unsetenv("NCCL_CUMEM_ENABLE");
  EXPECT_THAT(describe_nccl().on_one_host, testing::ElementsAre("NCCL_CUMEM_ENABLE=0"));
  EXPECT_THROW((void)nccl_connector(gpu::kGpu, rank_, size_), UsageError);
  setenv("NCCL_CUMEM_ENABLE", "1", 1);
  EXPECT_THAT(describe_nccl().on_one_host, testing::ElementsAre("NCCL_CUMEM_ENABLE on or unset"));
  unsetenv("NCCL_CUMEM_ENABLE");
  EXPECT_TRUE(describe_nccl().may_use_nvlink);
  std::ofstream(file) << "NCCL_P2P_DISABLE=1\n";
  EXPECT_FALSE(describe_nccl().may_use_nvlink);
  unsetenv("NCCL_CONF_FILE");
  std::filesystem::remove(file);
}

}  // namespace
}  // namespace weightcast::transport
