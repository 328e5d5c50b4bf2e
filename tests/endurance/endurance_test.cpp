// A thousand updates of all kinds, some of which fail. Rank 0 is the trainer.
#include <fstream>
#include <future>
#include <list>

#include "base/throws.hpp"
#include "endurance/growth.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using testing::HasSubstr;

const TensorSpec kPlain{"plain", DType::float32, {4, 64}};
const TensorSpec kReversed{"reversed", DType::bfloat16, {4, 64}};

enum class Turn : std::uint8_t {
  whole,
  partial,
  check,
  release,
  source_fails,
  layout_fails,
  caches_fail,
  damage,
};

/// Each failure is followed by a whole update, and meets both `update` and `update_async`.
Turn turn_of(Version version) {
  constexpr std::array kRare{Turn::partial,      Turn::check,        Turn::release,
                             Turn::source_fails, Turn::layout_fails, Turn::caches_fail,
                             Turn::damage};
  const Version step = version % kCycle;
  return step % 7 == 6 ? kRare[step / 7 % kRare.size()] : Turn::whole;
}

class Endurance : public testing::TestWithParam<Mode> {
 protected:
  Endurance() {
    peer.options.mode = GetParam();
    peer.options.bucket_bytes = 1024;
    // The last rank reads the ring of the one before, which is fed over the wire.
    peer.options.share_rings = true;
    peer.tap->host = rank() == 0 ? "trainer" : "engines";
    if (rank() == 0) {
      peer.offer(local(kPlain));
      peer.offer(local(kReversed));
      peer.trainer->source_ready = [this](Version) { fail_in(Turn::source_fails); };
    } else {
      peer.want(local(kPlain));
      peer.want_reversed(local(kReversed))->before_post_process = [this] {
        fail_in(Turn::layout_fails);
      };
      peer.rollout->invalidate_caches = [this] { fail_in(Turn::caches_fail); };
      peer.tap->damages = [this](std::span<std::byte> bytes) {
        bytes.front() ^= std::byte{turn == Turn::damage};
      };
    }
    peer.connect();
  }

  void fail_in(Turn failing) const {
    if (turn == failing) {
      throw std::runtime_error("as planned");
    }
  }

  void send(Version version) {
    if (peer.trainer && version % 2 == 0) {
      peer.write_sources(version);
      std::ignore = peer.broadcaster->update_async(version).result();
    } else {
      peer.update(version);
    }
  }

  void take_turn(Version version) {
    switch (turn = turn_of(version)) {
      case Turn::partial:
        peer.update(version, {{kPlain.name}});
        break;
      case Turn::check:
        peer.check();
        break;
      case Turn::release:
        peer.broadcaster->release();
        [[fallthrough]];
      case Turn::whole:
        send(version);
        EXPECT_TRUE(peer.holds(version));
        break;
      case Turn::damage:
        EXPECT_THROW(send(version), ChecksumError);
        break;
      default:
        EXPECT_THAT([&] { send(version); }, throws<HookError>("as planned"));
    }
  }

  std::atomic<Turn> turn = Turn::whole;
  Peer peer;
};

TEST_P(Endurance, AThousandUpdatesLeaveMemoryThreadsAndDescriptorsFlat) {
  EXPECT_TRUE(stays_flat([this](Version version) { take_turn(version); }));
}

INSTANTIATE_TEST_SUITE_P(InPlace, Endurance, testing::Values(Mode::in_place));
INSTANTIATE_TEST_SUITE_P(Staged, Endurance, testing::Values(Mode::staged));

TEST(Growth, IsSeenAtAHundredBytesAnUpdateOrOneThreadOrDescriptorInACycle) {
  std::list<std::array<char, 100>> blocks;
  std::promise<void> done;
  const std::shared_future<void> is_done = done.get_future();
  std::vector<std::jthread> threads;
  std::vector<std::ifstream> files;
  const testing::AssertionResult result = stays_flat([&](Version version) {
    blocks.emplace_back();
    if (version % kCycle == 0) {
      threads.emplace_back([is_done] { is_done.wait(); });
      files.emplace_back().rdbuf()->pubsetbuf(nullptr, 0);
      files.back().open("/dev/null");
    }
  });
  done.set_value();
  EXPECT_THAT(result.message(),
              testing::AllOf(HasSubstr("heap bytes grew"), HasSubstr("descriptors grew by 8 "),
                             HasSubstr("threads grew by 8 ")));
}

}  // namespace
}  // namespace weightcast::test
