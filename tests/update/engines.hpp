// A job with several engines. Rank 0 is the trainer. Ranks 2 and 3 are one engine, and each other
// rank is one by itself.
#pragma once

#include <gtest/gtest.h>

#include <set>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "update/peer.hpp"

namespace weightcast::test {

inline constexpr int kLayers = 4;
inline constexpr std::int64_t kLayerBytes = 128 << 10;

inline LocalTensor layer(int index) {
  return local({text("layer", index), DType::float32, {2, kLayerBytes / 8}});
}

/// Engines are numbered from 10, so that no number is mistaken for a rank.
inline int engine_of(int member) { return 10 + (member == 3 ? 2 : member); }

class Engines : public testing::Test {
 protected:
  Engines() {
    peer.options.bucket_bytes = kLayerBytes / 2;
    peer.options.ring_slots = 2;
    peer.options.timeout = std::chrono::seconds(2);
    peer.tap->host = text("host", rank() / 2);
    for (int index = 0; index < kLayers; ++index) {
      if (rank() == 0) {
        peer.offer(layer(index), {}, index == 0);
      } else if (index == 0) {
        peer.want(layer(index), {}, true);
      } else {
        layouts.push_back(peer.want_reversed(layer(index)));
      }
    }
    if (peer.rollout) {
      peer.rollout->engine = engine_of(rank());
    }
  }

  void start() {
    peer.connect();
    peer.update(1);
  }

  /// Sends a version that must go on without the engines of the `culprits`, who wait in a barrier
  /// meanwhile. The next update and a check must not mind that they have come back to life.
  Report update_without(const std::set<int>& culprits, Version version) {
    std::set<int> lost;
    std::ranges::transform(culprits, std::inserter(lost, lost.end()), engine_of);
    const bool is_lost = lost.contains(engine_of(rank()));
    Report report;
    if (is_lost) {
      EXPECT_THAT([&] { peer.update(version); },
                  throws<DroppedError>(text("without rank ", rank())));
      expect_retired();
    } else {
      report = peer.update(version);
      EXPECT_TRUE(peer.serves(version));
    }
    if (!culprits.contains(rank())) {
      barrier();
    }
    if (!is_lost) {
      expect_dropped(report, lost);
      expect_calm(version, report.engines);
    }
    return report;
  }

  static void expect_dropped(const Report& report, const std::set<int>& engines) {
    std::set<int> dropped;
    for (const DroppedEngine& engine : report.dropped) {
      dropped.insert(engine.engine.value());
      EXPECT_EQ(engine.ranks, engine.engine == 12 ? std::vector({2, 3})
                                                  : std::vector{engine.engine.value() - 10});
    }
    EXPECT_EQ(dropped, engines);
    EXPECT_EQ(report.engines, size() - 2 - std::ssize(engines));
  }

  void expect_calm(Version version, int engines) {
    EXPECT_NO_THROW(peer.check());
    const Report next = peer.update(version + 1);
    EXPECT_TRUE(next.dropped.empty());
    EXPECT_EQ(next.engines, engines);
    EXPECT_TRUE(peer.serves(version + 1));
  }

  void expect_retired() {
    EXPECT_THROW(std::ignore = peer.broadcaster->gate().enter(), ClosedError);
    EXPECT_FALSE(peer.broadcaster->receive());
  }

  /// This rank falls silent as it gets that order, and carries it out after the next barrier.
  void freeze_at(commit::Phase phase) const {
    peer.tap->loses = [phase, thawed = false](const Bytes& message) mutable {
      if (!thawed && orders(message, phase)) {
        thawed = true;
        barrier();
      }
      return false;
    };
  }

  /// Its heartbeats go on.
  void stick_in_a_layout() const {
    layouts.front()->before_post_process = [stuck = true]() mutable {
      if (std::exchange(stuck, false)) {
        barrier();
      }
    };
  }

  static std::string reason_in(const Report& report) {
    return report.dropped.empty() ? "" : report.dropped.front().reason;
  }

  Peer peer;
  std::vector<std::shared_ptr<Reversed>> layouts;
};

}  // namespace weightcast::test
