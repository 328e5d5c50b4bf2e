// A small job for tests of what a failed update leaves. Rank 0 is the trainer.
#pragma once

#include <gtest/gtest.h>

#include "base/text.hpp"
#include "update/peer.hpp"

namespace weightcast::test {

inline LocalTensor layer(int index) {
  return local({text("layer", index), DType::bfloat16, {8, 64}});
}

/// Four layers, each a bucket of its own: plain, cast, and two in a layout that cannot invert.
class FourLayers : public testing::Test {
 protected:
  explicit FourLayers(Mode mode) {
    peer.options.mode = mode;
    peer.options.bucket_bytes = layer(0).spec.bytes();
    peer.options.max_open_bytes = 0;
    if (rank() == 0) {
      for (int index = 0; index < 4; ++index) {
        peer.offer(layer(index), {}, index % 2 == 0);
      }
      return;
    }
    LocalTensor wider = layer(1);
    wider.spec.dtype = DType::float32;
    peer.want(layer(0), {}, true);
    peer.want(wider, {}, true);
    third = peer.want_reversed(layer(2));
    fourth = peer.want_reversed(layer(3));
  }

  void start() {
    peer.connect();
    peer.update(1);
  }

  void expect_unharmed(Version version) {
    EXPECT_TRUE(peer.serves(version));
    peer.write_sources(version);
    EXPECT_NO_THROW(peer.check());
  }

  void expect_closed_gate() const {
    EXPECT_TRUE(rank() == 0 || !gate().try_enter());
    EXPECT_TRUE(rank() == 0 || !gate().version());
  }

  Gate gate() const { return peer.broadcaster->gate(); }

  Peer peer;
  std::shared_ptr<Reversed> third = std::make_shared<Reversed>();
  std::shared_ptr<Reversed> fourth = std::make_shared<Reversed>();
};

class EitherMode : public FourLayers, public testing::WithParamInterface<Mode> {
 protected:
  EitherMode() : FourLayers(GetParam()) {}

  /// What version 1 should have become once an update has failed in its transfer.
  void expect_nothing_published() {
    GetParam() == Mode::staged ? expect_unharmed(1) : expect_closed_gate();
  }
};

}  // namespace weightcast::test
