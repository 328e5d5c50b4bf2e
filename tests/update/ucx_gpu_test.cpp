// UCX with rings on GPUs. The double's GPU memory is host memory, which the real UCX moves, so on
// the double these show the library's side of it, and nothing of UCX's CUDA transports.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "support/gpu.hpp"
#include "transport/ucx.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

/// Rank 0 trains, and each other rank is an engine.
class UcxOnGpus : public testing::Test {
 protected:
  UcxOnGpus() {
    peer.options.bucket_bytes = 64 << 10;
    for (const bool on_gpu : {true, false}) {
      const LocalTensor tensor = local({text("w", on_gpu), DType::float32, {300'000}});
      rank() == 0 ? peer.offer(tensor, {}, on_gpu) : peer.want(tensor, {}, on_gpu);
    }
  }

  void expect_overlapped_updates_over_ucx() {
    ASSERT_TRUE(transport::describe_ucx().has_cuda) << "this UCX would keep the rings on the host";
    peer.connect();
    EXPECT_EQ(peer.broadcaster->transport(), Transport::ucx);
    for (const Version version : {1, 2}) {
      if (rank() == 0) {
        peer.write_sources(version);
        EXPECT_EQ(peer.broadcaster->update_async(version).result().version, version);
      } else {
        peer.update(version);
      }
      EXPECT_TRUE(peer.serves(version));
      peer.broadcaster->release();
    }
  }

  Peer peer;
};

TEST_F(UcxOnGpus, MovesUpdatesInPlace) {
  peer.options.transport = Transport::ucx;
  expect_overlapped_updates_over_ucx();
}

TEST_F(UcxOnGpus, MovesStagedUpdates) {
  peer.options.transport = Transport::ucx;
  peer.options.mode = Mode::staged;
  expect_overlapped_updates_over_ucx();
}

/// These need RDMA on every rank, or several GPUs.
using UcxOnTheDouble = UcxOnGpus;

TEST_F(UcxOnTheDouble, IsTheDefaultForStagedUpdates) {
  peer.options.transport = Transport::automatic;
  peer.options.mode = Mode::staged;
  expect_overlapped_updates_over_ucx();
}

TEST_F(UcxOnTheDouble, FeedsRanksThatShareAGpuThroughOneRing) {
  peer.options.transport = Transport::ucx;
  peer.options.share_rings = true;
  peer.tap->host = text("host", rank() / 2);
  share_device(rank() / 2);
  expect_overlapped_updates_over_ucx();
}

}  // namespace
}  // namespace weightcast::test
