// Whole updates in which one call of CUDA or NCCL fails, on the double.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>
#include <mpi.h>

#include <array>
#include <barrier>
#include <future>

#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "support/gpu_double/control.hpp"
#include "update/four_layers.hpp"
#include "weightcast/store.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
namespace gpu = gpu_double;

struct Breakage {
  const char* function;
  int code;
};

constexpr auto kBreakages = std::to_array<Breakage>({
    {"cudaMalloc", cudaErrorUnknown},  // after running out of memory, it is tried again
    {"cudaHostAlloc", cudaErrorMemoryAllocation},
    {"cudaStreamCreateWithFlags", cudaErrorMemoryAllocation},
    {"cudaEventCreateWithFlags", cudaErrorMemoryAllocation},
    {"cudaMemcpyAsync", cudaErrorInvalidValue},
    {"cudaLaunchKernel", cudaErrorLaunchOutOfResources},
    {"cudaEventRecord", cudaErrorUnknown},
    {"cudaEventQuery", cudaErrorUnknown},
    {"ncclGetUniqueId", ncclSystemError},
    {"ncclCommGetAsyncError", ncclSystemError},
    {"ncclCommInitRankConfig", ncclSystemError},
    {"bootstrap", ncclSystemError},
    {"first contact", ncclSystemError},
    {"ncclSend", ncclSystemError},
    {"ncclRecv", ncclSystemError},
    {"ncclGroupEnd", ncclSystemError},
});

/// Only polling makes more, and for as long as it has to wait.
constexpr std::size_t kMostCalls = 60;

bool on_any_rank(bool own) {
  barrier();
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_CXX_BOOL, MPI_LOR, MPI_COMM_WORLD);
  return own;
}

class GpuFailure : public EitherMode {
 protected:
  /// Fails each call that an update makes of that function, on each rank in turn.
  void sweep(const Breakage& breakage) {
    peer.update(version_);
    int strikes = 0;
    for (int victim = 0; victim < size(); ++victim) {
      for (std::size_t spared = 0; spared < kMostCalls; ++spared, ++strikes) {
        SCOPED_TRACE(text("call ", spared + 1, " of ", breakage.function, " on rank ", victim));
        if (!update_with(breakage, victim, spared)) {
          break;
        }
      }
    }
    EXPECT_GT(strikes, 0) << "no update calls " << breakage.function;
  }

 private:
  /// Sends the next version, into a new ring and communicator, and lets the victim's call fail.
  /// Returns false if the update had too few such calls for that.
  bool update_with(const Breakage& breakage, int victim, std::size_t spared) {
    peer.broadcaster->release();
    if (rank() == victim) {
      gpu::fail_later(breakage.function, breakage.code, spared);
    }
    bool threw = false;
    try {
      peer.update(++version_);
    } catch (const RankError& error) {
      const bool is_full = breakage.code == cudaErrorMemoryAllocation &&
                           std::string_view(breakage.function).starts_with("cuda");
      EXPECT_EQ(typeid(error), is_full ? typeid(OutOfMemoryError) : typeid(TransportError))
          << error.what();
      EXPECT_EQ(error.rank(), victim) << error.what();
      threw = true;
    }
    const bool struck = on_any_rank(rank() == victim && !gpu::call_off(breakage.function));
    EXPECT_EQ(threw, struck);
    expect_one_whole_version();
    if (struck) {
      peer.update(++version_);
    }
    EXPECT_TRUE(peer.serves(version_));
    return struck;
  }

  void expect_one_whole_version() {
    const std::optional<Version> served = rank() == 0 ? std::nullopt : gate().version();
    if (served) {
      EXPECT_TRUE(peer.serves(*served));
    }
    const bool has_old = on_any_rank(served == version_ - 1);
    const bool has_new = on_any_rank(served == version_);
    EXPECT_FALSE(has_old && has_new);
  }

  Version version_ = kNudged;  // so that a delta is small
};

INSTANTIATE_TEST_SUITE_P(Modes, GpuFailure, kModes, name_mode);

TEST_P(GpuFailure, AFailedCallIsBlamedOnItsRankTearsNothingAndIsHealedByTheNextUpdate) {
  start();
  for (const Breakage& breakage : kBreakages) {
    sweep(breakage);
  }
}

TEST_P(GpuFailure, AFailedCallIsHealedWithDeltasToo) {
  peer.options.delta = true;
  start();
  for (const Breakage& breakage : kBreakages) {
    sweep(breakage);
  }
}

TEST_P(GpuFailure, AReaderThatCannotMapARingIsBlamedAndNotItsLender) {
  peer.options.share_rings = true;
  share_device(rank() / 2);
  start();
  if (rank() == 1) {
    gpu::fail_next("cudaIpcOpenMemHandle", cudaErrorMemoryAllocation);
  }
  EXPECT_THAT([&] { peer.update(2); },
              throws<TransportError>("rank 1 failed", "the ring of rank 0", "out of memory"));
  expect_unharmed(1);
  peer.update(2);
  expect_unharmed(2);
}

TEST_P(GpuFailure, AGateThatLosesTrackOfOverlappingStepsFailsOneUpdate) {
  start();
  if (is_last()) {
    // The first step's work is over, the second's is under way, and asking about the third's fails.
    std::barrier with_stream(2);
    const auto meet = [&] { with_stream.arrive_and_wait(); };
    for (const int meetings : {1, 2}) {
      const Gate::Step step = gate().enter();
      for (int i = 0; i < meetings; ++i) {
        enqueue(0ms, meet);
      }
    }
    meet();
    meet();
    gpu::fail_later("cudaEventQuery", cudaErrorUnknown, 2);
    std::ignore = gate().enter();
    meet();
    synchronize();
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<TransportError>("waiting for a stream"));
  expect_unharmed(1);
  peer.update(2);
  expect_unharmed(2);
}

TEST_P(GpuFailure, AfterTheCommitOnlyAStagedCopyCanStillFailAndItClosesThatRankAlone) {
  start();
  peer.tap->loses = [](const Bytes& message) {
    if (is_last() && orders(message, commit::Phase::resume)) {
      gpu::fail_next("cudaEventQuery", cudaErrorUnknown);
    }
    return false;
  };
  if (GetParam() == Mode::staged) {
    EXPECT_THAT([&] { peer.update(2); }, throws<TransportError>("rank 2 failed while resuming"));
  } else {
    peer.update(2);
  }
  gpu::call_off("cudaEventQuery");
  peer.tap->loses = nullptr;
  if (is_last() && GetParam() == Mode::staged) {
    expect_closed_gate();
  } else {
    EXPECT_TRUE(peer.serves(2));
  }
  peer.update(3);
  expect_unharmed(3);
}

TEST_P(GpuFailure, ASleepThatCannotWaitForTheGpuIsATransportErrorAndLeavesTheEngineServing) {
  if (rank() != 0) {
    peer.rollout->memory.unmap = peer.rollout->memory.map = [](const std::string& /*tag*/) {};
  }
  start();
  if (rank() != 0) {
    gpu::fail_next("cudaEventRecord", cudaErrorUnknown);
    EXPECT_THAT([&] { peer.broadcaster->sleep(1); },
                throws<TransportError>(text("rank ", rank()), "recording an event"));
  }
  expect_unharmed(1);
}

TEST_P(GpuFailure, LaterUpdatesAskForNoMemoryThatCouldRunOut) {
  peer.options.delta = true;
  start();
  const auto allocations = [] { return gpu::calls("cudaMalloc") + gpu::calls("cudaHostAlloc"); };
  const std::size_t before = allocations();
  EXPECT_GT(peer.update(kNudged).delta_buckets, 0);
  EXPECT_EQ(allocations(), before);
}

TEST(GpuFailureInJoining, ALateEngineGetsATransportErrorAsAFounderWould) {
  const Store store = host_store().store;
  const StoreOptions elastic{.elastic = true, .join_timeout = 20s};
  const auto shard = [] { return Shard::whole("w", poisoned({4}, DType::float32)); };
  const auto join = [&](int engine, const Options& options) {
    return Broadcaster(join_engine(store, {.engine = engine}, elastic),
                       Rollout{.parameters = {Parameter::from_shards("w", {shard()})}}, options);
  };
  auto joining = std::async(std::launch::async, join, 0, Options());
  const Broadcaster trainer(join_trainer(store, {}, elastic), Trainer{.shards = {shard()}});
  const Broadcaster engine = joining.get();

  gpu::fail_next("cudaFuncGetAttributes", cudaErrorNoKernelImageForDevice);
  EXPECT_THAT([&] { join(1, {.gpu = gpu::kGpu}); },
              throws<TransportError>("rank 2", "CMAKE_CUDA_ARCHITECTURES"));
}

}  // namespace
}  // namespace weightcast::test
