// Connections that are refused, reset or cut while both ends are alive.
#include "rendezvous/elastic_job.hpp"
#include "rendezvous/freezer.hpp"
#include "rendezvous/proxy.hpp"

namespace weightcast::test {
namespace {

/// Nothing listens there.
control::Address closed_port() { return control::Socket::listen({"127.0.0.1"}).local_address(); }

/// The record of a living rank 0, behind a firewall that refuses connections.
std::jthread keep_writing_a_closed_port(const Store& store) {
  return std::jthread([store](const std::stop_token& stop) {
    for (LeaderRecord record{.id = 1, .address = closed_port(), .host = "near"};
         !stop.stop_requested(); ++record.rewrites) {
      put_record(store, record);
      std::this_thread::sleep_for(20ms);
    }
  });
}

// A wait for the timeout would end in a LostRankError.
TEST(Refused, AConnectionToALivingRankZeroIsAnErrorAtOnce) {
  const Store store = host_store().store;
  const std::jthread leader = keep_writing_a_closed_port(store);
  EXPECT_THAT([&] { join(store, engine(0), patient(), "near"); },
              throws<TransportError>("cannot reach trainer rank 0", "refused", "firewall"));
  EXPECT_THAT([&] { join(store, engine(0), patient(), "far"); },
              throws<UsageError>("on far cannot reach trainer rank 0 on near", "`address`"));
}

TEST(Refused, AConnectionToAPeersTransportFailsTheJobAtOnce) {
  const Store store = host_store().store;
  std::future<Joined> joining = start(store, engine(0));
  const Joined leader = join(store, trainer(0, 1, 1));
  const Joined follower = joining.get();
  membership::View view{.members = {{0, leader->self()}, {1, follower->self()}}};
  const control::Address address = view.members.at(1).address = closed_port();

  const auto connector = leader->host_connector(view);
  const auto connection = connector->connect(connector->make_unique_id());
  Bytes byte(1);
  connection->post({{transport::Transfer::Kind::send, 1, byte}});
  EXPECT_THAT([&] { std::ignore = eventually([&] { return connection->poll() > 0; }); },
              throws<Failure>("connecting to rank 1 at " + address.text(), "refused"));
}

/// Engine 0 reaches the trainer directly, and engine 1 through a proxy.
class Links : public RunningJob {
 protected:
  void SetUp() override {
    options_.timeout = 3s;
    options_.min_engines = 1;
    start_job();
    proxy_.emplace(store_);
    remote_.emplace(freezer_.wrap(proxy_->store), EngineSpec{.number = 1}, options_);
    update(2);
  }

  std::optional<Proxy> proxy_;
  std::optional<Engine> remote_;
  Freezer freezer_;
};

TEST_F(Links, AnEngineWhoseConnectionIsResetIsDropped) {
  proxy_->reset();
  remote_->expect_closed();
  EXPECT_THAT(remote_->errors(), testing::HasSubstr("DroppedError"));
  EXPECT_EQ(update(3).engines, 1);
}

TEST_F(Links, AnEngineClosesItsGateWhenTheStoreShowsThatASilentRankZeroRunsOn) {
  proxy_->keep_rewriting();
  proxy_->cut(true);
  EXPECT_TRUE(eventually([&] { return remote_->is_closed(); }));
  proxy_->cut(false);
  EXPECT_TRUE(eventually([&] { return remote_->serves(2); }));
}

TEST_F(Links, AnEngineThatAFirewallKeepsFromARunningRankZeroIsDropped) {
  proxy_->keep_rewriting();
  proxy_->refuse();
  remote_->expect_closed();
  EXPECT_THAT(remote_->errors(),
              testing::AllOf(testing::HasSubstr("DroppedError"), testing::HasSubstr("firewall")));
  EXPECT_EQ(update(3).engines, 1);
}

TEST_F(Links, AnEngineServesOnForAsLongAsTheStoreShowsThatRankZeroHasStopped) {
  proxy_->cut(true);
  std::this_thread::sleep_for(options_.timeout + 1s);
  EXPECT_TRUE(remote_->serves(2));

  freezer_.freeze();
  EXPECT_TRUE(eventually([&] { return remote_->is_closed(); }));
  proxy_->cut(false);
  EXPECT_TRUE(eventually([&] { return remote_->serves(2); }));
  update(3);
  EXPECT_TRUE(remote_->serves(3));
}

TEST_F(Links, AnEngineThatWasDroppedWhileItWasCutOffNeverServesAgain) {
  freezer_.freeze();
  proxy_->cut(true);
  EXPECT_EQ(update(3).dropped.size(), 1);
  EXPECT_TRUE(eventually([&] { return remote_->is_closed(); }));
  proxy_->cut(false);
  freezer_.thaw();
  remote_->expect_closed();
}

}  // namespace
}  // namespace weightcast::test
