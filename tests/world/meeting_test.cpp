// Processes that have joined a World, and go before the Broadcasters are made.
#include <ATen/ops/zeros.h>

#include "base/text.hpp"
#include "weightcast/broadcaster.hpp"
#include "world/ranks.hpp"

namespace weightcast::world {
namespace {

void make_broadcaster(const Member& member) {
  const Shard shard = Shard::whole("w", at::zeros({4}));
  const Options options{.join_timeout = 100s};
  if (member->rank() == 0) {
    const Broadcaster trainer(World(member), Trainer{.shards = {shard}}, options);
  } else {
    const Rollout rollout{.parameters = {Parameter::from_shards("w", {shard})}};
    const Broadcaster engine(World(member), rollout, options);
  }
}

class Meeting : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Meeting, testing::Values(0, 2));

TEST_P(Meeting, ARankThatGoesWithoutABroadcasterIsNamedToAllTheOthers) {
  const auto hosted = host_store("127.0.0.1", 0);
  std::vector<Member> members = join_all(hosted.store, {trainer(0, 1, 2), engine(0), engine(1)});
  std::vector<std::shared_future<void>> survivors;
  for (const Member& member : members) {
    if (member->rank() != GetParam()) {
      survivors.emplace_back(std::async(std::launch::async, make_broadcaster, member));
    }
  }
  members[GetParam()].reset();
  for (const std::shared_future<void>& survivor : survivors) {
    EXPECT_THAT([&] { survivor.get(); }, throws<RankError>(text("rank ", GetParam(), " has left")));
  }
}

}  // namespace
}  // namespace weightcast::world
