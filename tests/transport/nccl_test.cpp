// The NCCL transport under faults, on the double, which fails a test that breaks one of its rules.
#include <gmock/gmock.h>

#include <cstdlib>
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
  connection_->post({receive(previous_, blank(64))});
  const std::size_t recorded = gpu::calls("cudaEventRecord");
  EXPECT_TRUE(test::eventually(
      [&] { return connection_->poll() == 0 && gpu::calls("cudaEventRecord") > recorded; }));
  gpu::inject_async_error(ncclSystemError);
  blank(1);
  slots_->pop_back();  // Freeing waits for the GPU, so the kernel is gone and its event is done.
  expect_failure("moving weights");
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
    connection_->post({send(next_, blank(64)), receive(previous_, blank(64))});
    gpu::fail_next(function, ncclInvalidArgument);
    expect_failure("failed while");
    abort_and_recover();
  }
}

TEST_F(Nccl, AFailedStartIsAFailure) {
  gpu::fail_next("ncclCommInitRankConfig", ncclSystemError);
  EXPECT_THAT([&] { connect(); }, ThrowsMessage<Failure>(HasSubstr("connecting")));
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

}  // namespace
}  // namespace weightcast::transport
