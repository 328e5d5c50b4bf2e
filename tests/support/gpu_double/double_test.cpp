// Breaks the double's rules on purpose, on two ranks, and expects to be caught.
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <mpi.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <thread>

#include "base/bytes.hpp"
#include "kernels/launch.hpp"
#include "support/eventually.hpp"
#include "support/gpu_double/mesh.hpp"
#include "support/gpu_double/state.hpp"
#include "support/ranks.hpp"

namespace weightcast::test::gpu_double {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

/// What the double says, on any thread, while `misuse` runs.
std::string objections(const std::function<void()>& misuse) {
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter reporter(
        testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS, &results);
    misuse();
  }
  std::string all;
  for (int i = 0; i < results.size(); ++i) {
    all += results.GetTestPartResult(i).message();
  }
  return all;
}

void expect_objection(const std::string& words, const std::function<void()>& misuse) {
  EXPECT_THAT(objections(misuse), HasSubstr(words));
}

/// For a disagreement, which whichever rank sees first reports.
void expect_objection_somewhere(const std::string& words, const std::function<void()>& misuse) {
  int seen = objections(misuse).find(words) == std::string::npos ? 0 : 1;
  MPI_Allreduce(MPI_IN_PLACE, &seen, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  EXPECT_EQ(seen, 1) << "no rank objected that " << words;
}

class Double : public testing::Test {
 protected:
  static constexpr std::size_t kBytes = 4 * kBufferedBytes;

  Double() {
    current_gpu() = kGpu;
    cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event_, cudaEventDisableTiming);
    cudaMalloc(reinterpret_cast<void**>(&memory_), kBytes);
    config_.blocking = 0;
  }

  ~Double() override {
    barrier();
    if (comm_ != nullptr) {
      ncclCommAbort(comm_);
    }
    cudaFree(memory_);
    cudaEventDestroy(event_);
    cudaStreamDestroy(stream_);
  }

  void share_id() {
    ncclGetUniqueId(&id_);
    MPI_Bcast(&id_, sizeof id_, MPI_BYTE, 0, MPI_COMM_WORLD);
  }
  ncclResult_t start() { return ncclCommInitRankConfig(&comm_, 2, id_, rank(), &config_); }

  ncclResult_t state() {
    ncclResult_t result = ncclInternalError;
    ncclCommGetAsyncError(comm_, &result);
    return result;
  }
  ncclResult_t settled() {
    EXPECT_TRUE(eventually([&] { return state() != ncclInProgress; }));
    return state();
  }
  /// Also waits for the kernel.
  ncclResult_t finished() {
    settled();
    cudaStreamSynchronize(stream_);
    return state();
  }

  void connect() {
    share_id();
    ASSERT_EQ(start(), ncclInProgress);
    ASSERT_EQ(settled(), ncclSuccess);
  }

  ncclResult_t send(std::size_t bytes = 8, std::size_t at = 0) {
    return ncclSend(memory_ + at, bytes, ncclUint8, peer_, comm_, stream_);
  }
  ncclResult_t receive(std::size_t bytes = 8, std::size_t at = 512) {
    return ncclRecv(memory_ + at, bytes, ncclUint8, peer_, comm_, stream_);
  }
  ncclResult_t broadcast(int root, std::size_t bytes) {
    return ncclBroadcast(memory_, memory_, bytes, ncclUint8, root, comm_, stream_);
  }

  /// Connects, and makes first contact both ways.
  void warm_up() {
    connect();
    ncclGroupStart();
    send();
    receive();
    ncclGroupEnd();
    ASSERT_EQ(finished(), ncclSuccess);
    barrier();
  }

  const int peer_ = 1 - rank();
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  std::byte* memory_ = nullptr;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  ncclUniqueId id_{};
  ncclComm_t comm_ = nullptr;
};

TEST_F(Double, NewMemoryIsDirty) {
  EXPECT_EQ(std::ranges::count(std::span(memory_, kBytes), std::byte{0xFF}), kBytes);
}

TEST_F(Double, TheGpuMustBeSelected) {
  expect_objection("without selecting", [&] { std::thread(cudaEventQuery, event_).join(); });
}

TEST_F(Double, AsynchronousCopiesNeedPinnedMemory) {
  const Bytes pageable(8);
  expect_objection("not pinned", [&] {
    cudaMemcpyAsync(memory_, pageable.data(), 8, cudaMemcpyDefault, stream_);
  });
}

/// The table of a run of 16 bytes, which it writes to `replica`.
kernels::Tiles tiles_of(std::byte* tensor, std::byte* replica) {
  const kernels::TileTable table(
      std::array{kernels::make_copy(tensor, {1}, DType::uint8, DType::uint8, {{16}, 0, 16})});
  std::ranges::copy(table.bytes(), replica);
  return table.at(replica);
}

TEST_F(Double, AKernelReachesOnlyGpuMemory) {
  Bytes host(sizeof(kernels::TiledRun));
  std::byte* const table = memory_ + 512;
  const auto launch = [&](std::byte* tensor, std::byte* replica, std::byte* bucket) {
    (void)kernels::enqueue(kernels::PackKernel{tiles_of(tensor, replica), bucket}, stream_);
    cudaStreamSynchronize(stream_);
  };
  expect_objection("tensor is on the host", [&] { launch(host.data(), table, memory_); });
  expect_objection("out of the GPU's reach", [&] { launch(memory_, table, host.data()); });
  expect_objection("table is not in GPU", [&] { launch(memory_, host.data(), memory_); });
}

TEST_F(Double, ADigestIsSummedInGpuMemory) {
  std::uint64_t on_host = 0;
  const kernels::ScanKernel kernel{.tiles = tiles_of(memory_, memory_ + 512), .sums = &on_host};
  expect_objection("sums are not in GPU", [&] {
    (void)kernels::enqueue(kernel, stream_);
    cudaStreamSynchronize(stream_);
  });
}

TEST_F(Double, ACommunicatorMustNotBlock) {
  share_id();
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  expect_objection("blocking communicator", [&] { start(); });
  unsetenv("NCCL_COMM_BLOCKING");
  config_.blocking = 1;
  expect_objection("blocking communicator", [&] { start(); });
}

TEST_F(Double, AnIdIsRealAndServesOnce) {
  expect_objection("did not come from", [&] { start(); });
  connect();
  barrier();
  ncclCommAbort(comm_);
  expect_objection("used twice", [&] { start(); });
}

TEST_F(Double, RanksMayNotShareAGpu) {
  share_gpu();
  share_id();
  expect_objection_somewhere("share a GPU", [&] {
    start();
    settled();
  });
}

TEST_F(Double, AnEventRecordedTooEarlyPrecedesTheWork) {
  connect();
  if (rank() == 0) {
    EXPECT_EQ(receive(), ncclInProgress);
    expect_objection("stream was used before", [&] { cudaEventRecord(event_, stream_); });
    EXPECT_TRUE(eventually([&] { return cudaEventQuery(event_) == cudaSuccess; }));
    EXPECT_EQ(state(), ncclInProgress) << "first contact needs the peer";
  }
}

TEST_F(Double, ACallMustBeSeenToFinishBeforeTheNext) {
  share_id();
  start();
  expect_objection("in progress", [&] { EXPECT_EQ(send(), ncclInvalidArgument); });
  ASSERT_EQ(settled(), ncclSuccess);
  send();
  expect_objection("in progress", [&] { receive(); });
  expect_objection("in progress", [&] { ncclCommFinalize(comm_); });
  expect_objection("in progress", [&] { ncclCommDestroy(comm_); });
}

TEST_F(Double, ASmallSendOnAConnectedLinkNeedsNoReceive) {
  warm_up();
  send(kBufferedBytes);
  EXPECT_EQ(finished(), ncclSuccess);
}

TEST_F(Double, LargeSendsWaitSoMutualOnesNeedOneGroup) {
  warm_up();
  send(kBufferedBytes + 1);
  ASSERT_EQ(settled(), ncclSuccess);
  receive(kBufferedBytes + 1, kBytes / 2);
  ASSERT_EQ(settled(), ncclSuccess);
  cudaEventRecord(event_, stream_);
  std::this_thread::sleep_for(50ms);
  EXPECT_EQ(cudaEventQuery(event_), cudaErrorNotReady);
}

TEST_F(Double, SendsMatchByOrderAndMustAgreeInSize) {
  connect();
  expect_objection_somewhere("8 bytes were sent to a receive of 16", [&] {
    ncclGroupStart();
    rank() == 0 ? send(8, 0) : receive(16, 0);
    rank() == 0 ? send(16, 64) : receive(8, 64);
    ncclGroupEnd();
    finished();
  });
  EXPECT_EQ(settled(), rank() == 1 ? ncclInvalidUsage : ncclSuccess);
}

TEST_F(Double, BroadcastsMustAgreeOnTheRoot) {
  connect();
  expect_objection("a broadcast has root", [&] {
    broadcast(rank(), 8);
    finished();
  });
}

TEST_F(Double, BroadcastsMustAgreeInSize) {
  connect();
  expect_objection("bytes were sent to a receive of", [&] {
    broadcast(0, 8 + rank());
    finished();
  });
}

TEST_F(Double, ArgumentsAreChecked) {
  connect();
  Bytes host(8);
  expect_objection("count of zero", [&] { send(0); });
  expect_objection("names rank", [&] { ncclSend(memory_, 8, ncclUint8, rank(), comm_, stream_); });
  expect_objection("names rank", [&] { broadcast(2, 8); });
  expect_objection("not on the GPU", [&] { send(kBytes + 1); });
  expect_objection("not on the GPU",
                   [&] { ncclRecv(host.data(), 8, ncclUint8, peer_, comm_, stream_); });
}

TEST_F(Double, AFailedCallFailsItsGroupAndItsCommunicator) {
  connect();
  ncclGroupStart();
  receive(8, 0);
  expect_objection("writes a buffer that it also uses", [&] { send(8, 4); });
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
  EXPECT_EQ(state(), ncclInvalidArgument);
  expect_objection("only abort is left", [&] { send(); });
  expect_objection("only abort is left", [&] { ncclCommDestroy(comm_); });
}

TEST_F(Double, AGroupIsBounded) {
  connect();
  ncclGroupStart();
  for (int i = 0; i < 256; ++i) {
    send();
  }
  expect_objection("so large", [&] { send(); });
  ncclGroupEnd();
}

TEST_F(Double, OneThreadCallsAtATime) {
  connect();
  ncclGroupStart();
  send();
  expect_objection("another thread", [&] { std::thread([&] { state(); }).join(); });
  expect_objection("no ncclGroupStart", [&] { std::thread(ncclGroupEnd).join(); });
  expect_objection("in an open group", [&] { ncclCommAbort(comm_); });
  ncclGroupEnd();
}

TEST_F(Double, TeardownGoesInOrder) {
  connect();
  expect_objection("needs ncclCommFinalize", [&] { ncclCommDestroy(comm_); });
  EXPECT_EQ(ncclCommFinalize(comm_), ncclInProgress);
  expect_objection("in progress", [&] { ncclCommDestroy(comm_); });
  EXPECT_EQ(settled(), ncclSuccess);
  expect_objection("twice", [&] { ncclCommFinalize(comm_); });
  expect_objection("after ncclCommFinalize", [&] { send(); });
  EXPECT_EQ(ncclCommDestroy(comm_), ncclSuccess);
  expect_objection("is gone", [&] { state(); });
  comm_ = nullptr;
}

TEST_F(Double, NothingIsLeftOpenWhenATestEnds) {
  connect();
  barrier();
  expect_objection("neither destroyed nor aborted", settle_nccl);
  comm_ = nullptr;
  ncclGroupStart();
  expect_objection("group was left open", settle_nccl);
}

TEST_F(Double, MemoryIsNotFreedUnderAnOperation) {
  warm_up();
  void* buffer = nullptr;
  cudaMalloc(&buffer, 8);
  ncclRecv(buffer, 8, ncclUint8, peer_, comm_, stream_);
  expect_objection("could still touch it", [&] { cudaFree(buffer); });
  expect_objection("freed twice", [&] { cudaFree(buffer); });
}

TEST_F(Double, AfterAnErrorKernelsExitWithTheirWorkUndone) {
  warm_up();
  receive();
  ASSERT_EQ(settled(), ncclSuccess);
  inject_async_error(ncclSystemError);
  EXPECT_EQ(finished(), ncclSystemError);
}

TEST_F(Double, AnAllocationHoldsUpOtherThreadsCallsUntilAnAbortEndsTheKernel) {
  warm_up();
  receive();
  ASSERT_EQ(settled(), ncclSuccess);
  const auto on_thread = [](auto call) {
    return std::async(std::launch::async, [call] {
      current_gpu() = kGpu;
      call();
    });
  };
  void* buffer = nullptr;
  const std::future<void> allocation = on_thread([&] { cudaMalloc(&buffer, 8); });
  std::future<void> query;
  EXPECT_TRUE(eventually([&] {
    query = on_thread([&] { cudaEventQuery(event_); });
    return query.wait_for(100ms) == std::future_status::timeout;
  }));
  EXPECT_EQ(allocation.wait_for(0s), std::future_status::timeout);
  barrier();
  ncclCommAbort(std::exchange(comm_, nullptr));
  query.wait();
  allocation.wait();
  cudaFree(buffer);
}

TEST_F(Double, OnlyARelaxedThreadMayCallBesideACapture) {
  set_capturing(true);
  expect_objection("invalidated a graph", [&] { cudaEventQuery(event_); });
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  EXPECT_EQ(objections([&] { cudaEventQuery(event_); }), "");
  cudaThreadExchangeStreamCaptureMode(&mode);
  set_capturing(false);
}

TEST_F(Double, ADeadPeerIsARemoteErrorThatLeavesTheKernelSpinning) {
  warm_up();
  if (rank() == 0) {
    drop_connections();
  } else {
    receive();
    EXPECT_TRUE(eventually([&] { return state() == ncclRemoteError; }));
    cudaEventRecord(event_, stream_);
    std::this_thread::sleep_for(50ms);
    EXPECT_EQ(cudaEventQuery(event_), cudaErrorNotReady);
  }
}

}  // namespace
}  // namespace weightcast::test::gpu_double
