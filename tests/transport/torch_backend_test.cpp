// What the transport over a user's backend does beyond the contract, with threads as ranks.
#include <ATen/ops/full.h>

#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/failure.hpp"
#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/footprint.hpp"
#include "transport/sealed_store.hpp"
#include "transport/stand_in_backend.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

class TorchBackend : public testing::Test {
 protected:
  /// Connects the first `count` of three ranks. Rank 0 has the `first` kind of backend.
  std::vector<std::unique_ptr<transport::Connection>> connect(
      int count, BackendKind first = BackendKind::host) {
    std::vector<std::unique_ptr<transport::Connection>> connections;
    Bytes id;
    for (int rank = 0; rank < count; ++rank) {
      const auto connector = transport::torch_connector(
          stand_in_group(rank == 0 ? first : BackendKind::host, store_, rank, 3));
      id = rank == 0 ? connector->make_unique_id() : id;
      connections.push_back(connector->connect(id));
    }
    return connections;
  }

  [[nodiscard]] bool leaves_nothing() const {
    return eventually([&] {
      const Footprint now = Footprint::now();
      return now.threads <= before_.threads && now.descriptors <= before_.descriptors;
    });
  }

  Store store_ = c10::make_intrusive<c10d::HashStore>();
  Footprint before_ = Footprint::now();
};

TEST_F(TorchBackend, CarriesAWorldsUpdatesAndLeavesNoKeyBehind) {
  const StoreOptions joining{
      .backend = stand_in_factory(BackendKind::host), .join_timeout = 20s, .secret = "a secret"};
  const Options options{.share_rings = false, .timeout = 20s};
  const Shard sent = Shard::whole("weight", at::full({1000}, 1.0));
  const Shard received = Shard::whole("weight", at::full({1000}, 0.0));
  std::future<void> training = std::async(std::launch::async, [&] {
    Broadcaster trainer(join_trainer(store_, {}, joining), Trainer{.shards = {sent}}, options);
    trainer.update(1);
    trainer.release();
    trainer.update(2);
  });
  {
    Broadcaster engine(join_engine(store_, {}, joining),
                       Rollout{.parameters = {Parameter::from_shards("weight", {received})}},
                       options);
    for (const Version version : {1, 2}) {
      EXPECT_EQ(engine.receive().value().version, version);
    }
  }
  training.get();
  EXPECT_TRUE(received.view.equal(sent.view));
  EXPECT_TRUE(eventually([&] { return store_->getNumKeys() == 0; }));
}

TEST_F(TorchBackend, WhatAFactoryThrowsIsAFailureAndStrandsNoPeer) {
  const auto connections = connect(3, BackendKind::missing);
  EXPECT_THAT([&] { std::ignore = eventually([&] { return connections[0]->poll() > 0; }); },
              throws<Failure>("could not connect", "no such device"));
  for (const auto& connection : connections) {
    connection->abort(nullptr);
  }
  EXPECT_TRUE(leaves_nothing());
}

TEST_F(TorchBackend, ARankThatNeverComesStrandsNobody) {
  for (const auto& connection : connect(2)) {
    connection->abort(nullptr);
  }
  EXPECT_TRUE(leaves_nothing());
  EXPECT_EQ(store_->getNumKeys(), 0);
}

TEST_F(TorchBackend, AStrangerCanNeitherReadNorReplaceWhatItPutsInTheStore) {
  const Store sealed =
      c10::make_intrusive<transport::SealedStore>(store_, "", control::Secret("a secret"), [] {});
  sealed->set("first", std::string("an address"));
  EXPECT_EQ(sealed->get_to_str("first"), "an address");
  EXPECT_THAT(store_->get_to_str("first"), testing::Not(testing::HasSubstr("an address")));

  store_->set("second", store_->get("first"));
  store_->set("first", std::string("another address"));
  for (const char* key : {"first", "second"}) {
    EXPECT_THAT([&] { sealed->get(key); }, throws<Failure>("without the job's secret"));
  }
}

}  // namespace
}  // namespace weightcast::test
