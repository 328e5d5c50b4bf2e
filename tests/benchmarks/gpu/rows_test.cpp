// The GPU benchmark's rows on the test double, at tiny sizes. No time is checked.
#include <ATen/ops/from_blob.h>
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <mpi.h>

#include <sstream>

#include "benchmarks/gpu/ranks.hpp"
#include "benchmarks/gpu/sections.hpp"
#include "benchmarks/gpu/weights.hpp"
#include "support/gpu.hpp"
#include "support/gpu_double/control.hpp"

namespace weightcast::benchmark {
namespace {

namespace gpu = test::gpu_double;
using testing::ContainsRegex;

/// The double's GPU memory is host memory.
at::Tensor on_host(const at::Tensor& tensor) {
  test::synchronize();
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void* /*data*/) {},
      tensor.scalar_type());
}

class Rows : public testing::Test {
 protected:
  void expect_rows(int rows, int failures) const {
    EXPECT_EQ(table_.rows(), rows);
    EXPECT_EQ(table_.failures(), failures) << out_.str();
  }

  void expect_printed(const std::string& pattern) const {
    if (own_rank() == 0) {
      EXPECT_THAT(out_.str(), ContainsRegex(pattern));
    }
  }

  Bench bench_{{at::kCUDA, gpu::kGpu}, Sizes::tiny(), on_host};
  std::ostringstream out_;
  Table table_{out_};
};

TEST_F(Rows, BucketsGoThroughTheKernels) {
  time_buckets(bench_, table_);
  EXPECT_GT(table_.rows(), 0);
  EXPECT_EQ(table_.failures(), 0) << out_.str();
  EXPECT_EQ(gpu::calls("cudaLaunchKernel") > 0, own_rank() == 0);
}

TEST_F(Rows, ABucketOfFp8BlocksTakesOneLaunchAndNoWait) {
  // Each sample, and two more to warm up, packs one bucket of each of these many tensors.
  bench_.sizes.buckets = {bench_.sizes.sweep / 8};
  const std::size_t samples = own_rank() == 0 ? bench_.sizes.samples + 2 : 0;
  const std::size_t buckets = 4;
  for (const auto& [name, launches] : {std::pair("fp8-block, experts", 1), {"fp8-channel", 2}}) {
    const std::size_t launches_before = gpu::calls("cudaLaunchKernel");
    const std::size_t waits_before = gpu::calls("copy_ to the host");
    Table table(out_, name);
    time_quantising(bench_, table);
    EXPECT_EQ(table.rows(), 1);
    EXPECT_EQ(table.failures(), 0) << out_.str();
    EXPECT_EQ(gpu::calls("cudaLaunchKernel") - launches_before, samples * buckets * launches);
    EXPECT_EQ(gpu::calls("copy_ to the host") - waits_before, samples);  // for the flags
  }
}

TEST_F(Rows, QuantisedBucketsAreTheHosts) {
  time_quantising(bench_, table_);
  EXPECT_GT(table_.rows(), 0);
  EXPECT_EQ(table_.failures(), 0) << out_.str();
}

TEST_F(Rows, AColocatedEngineReadsTheTrainersRing) {
  test::share_device(0);
  time_colocated(bench_, table_);
  expect_rows(3, 0);
  EXPECT_EQ(gpu::calls("cudaIpcOpenMemHandle") > 0, own_rank() == 1);
  EXPECT_EQ(gpu::calls("ncclSend"), 0);
}

TEST_F(Rows, TheLinkCarriesTheBaselineAndTheUpdates) {
  time_link(bench_, table_, "over the double");
  expect_rows(3, 0);
  EXPECT_GT(gpu::calls("ncclBroadcast"), 0);
  EXPECT_GT(gpu::calls(own_rank() == 0 ? "ncclSend" : "ncclRecv"), 0);
}

TEST_F(Rows, AFailedLaunchFailsOneRowAndHidesNoOther) {
  gpu::fail_next("cudaLaunchKernel", cudaErrorLaunchOutOfResources);
  time_buckets(bench_, table_);
  EXPECT_EQ(table_.failures(), 1);
  expect_printed("pack 16 KiB, dense +FAILED: on rank 0, CUDA failed while launching");
  expect_printed("digest 64 KiB, transposed +[0-9]");
}

TEST_F(Rows, DamageOnTheLinkFailsEveryRowThatCrossesIt) {
  test::tap_gpu_transport([](std::span<std::byte> bytes) {
    if (own_rank() == 1) {
      bytes.back() ^= std::byte{1};
    }
  });
  time_link(bench_, table_, "over the double");
  expect_rows(3, 3);
  expect_printed("loop +FAILED: on rank 1, tensor 0 of version 1 has the wrong bytes");
}

TEST_F(Rows, WeightsThatStopArrivingAreNoticed) {
  for (const Change change : {Change::all, Change::one_percent}) {
    table_.run_together("stale", [&] {
      const Weights weights(bench_, bench_.sizes.tensor, change);
      const at::Tensor tensor = on_host(weights.tensors().at(0));
      return weights.time([&](Version version) {
        if (version == 1) {
          MPI_Bcast(tensor.data_ptr(), static_cast<int>(tensor.nbytes()), MPI_BYTE, 0,
                    MPI_COMM_WORLD);
        }
      });
    });
    expect_printed("FAILED: on rank 1, tensor 0 of version 2 has the wrong bytes");
    out_.str({});
  }
  expect_rows(2, 2);
}

TEST_F(Rows, TheRanksStayInStepWhenOneThrowsBeforeAMeeting) {
  for (const int thrower : {0, 1}) {
    table_.run_together("broken", [&] {
      if (own_rank() == thrower) {
        throw std::runtime_error("the row broke");
      }
      meet();
      ADD_FAILURE() << "the meeting went on without the other rank";
      return Measurement();
    });
    expect_printed(text("FAILED: on rank ", thrower, ", the row broke"));
  }
  table_.run_together("sound",
                      [] { return Measurement{4'000'000'000, meet(own_rank() + 1), 0.5}; });
  expect_rows(3, 2);
  expect_printed("sound +4.00 +2.00 +8.00 +2000000.00");
}

}  // namespace
}  // namespace weightcast::benchmark
