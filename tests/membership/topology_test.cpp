#include "membership/topology.hpp"

#include <gtest/gtest.h>

#include "base/throws.hpp"
#include "weightcast/error.hpp"

namespace weightcast::membership {
namespace {

using test::throws;

Members on_gpus(const std::vector<std::string>& gpus) {
  Members members;
  for (int rank = 0; rank < std::ssize(gpus); ++rank) {
    members[rank] = {.host = "a", .gpu = gpus[rank], .nccl = {"NCCL 2.28.9"}};
  }
  return members;
}

Transport choose(const Members& members, const Options& options = {}) {
  return choose_transport(members, options, Transport::mpi);
}

TEST(Topology, NcclIsTheDefaultOnlyIfEveryRankHasAGpu) {
  EXPECT_EQ(choose(on_gpus({"x", "y"})), Transport::nccl);
  EXPECT_EQ(choose(on_gpus({"x", ""})), Transport::mpi);
  EXPECT_EQ(choose(on_gpus({"x", "y"}), {.transport = Transport::mpi}), Transport::mpi);
  EXPECT_THAT([] { return choose(on_gpus({"x", ""}), {.transport = Transport::nccl}); },
              throws<PlanError>("rank 1 has no GPU"));
  EXPECT_THAT([] { return choose(on_gpus({"x", ""}), {.transport = Transport::torch}); },
              throws<PlanError>("not launched with it; use mpi"));
}

/// Each rank is on a host of its own, and has a UCX with all features.
Members with_ucx(const std::vector<std::string>& gpus) {
  Members members = on_gpus(gpus);
  for (auto& [rank, member] : members) {
    member.host = std::to_string(rank);
    member.ucx = {.version = "1.22.0", .has_rdma = true, .has_cuda = true, .has_cuda_ipc = true};
  }
  return members;
}

TEST(Topology, UcxIsTheDefaultWhereNcclIsNotAndEveryRankHasAGpuAndRdma) {
  const Options staged{.mode = Mode::staged};
  EXPECT_EQ(choose(with_ucx({"x", "y"})), Transport::nccl);
  EXPECT_EQ(choose(with_ucx({"x", "y"}), staged), Transport::ucx);
  EXPECT_EQ(choose(with_ucx({"x", ""}), staged), Transport::mpi);

  Members old = with_ucx({"x", "y"});
  old[1].ucx.version = "1.9.0";
  EXPECT_EQ(obstacle_to_ucx(old), "rank 1 has UCX 1.9.0, and the default needs 1.22");

  Members members = with_ucx({"x", "y"});
  members[1].ucx.has_rdma = false;
  EXPECT_EQ(choose(members, staged), Transport::mpi);
  EXPECT_EQ(obstacle_to_ucx(members), "UCX finds no RDMA device on rank 1");
  EXPECT_EQ(choose(members, {.transport = Transport::ucx}), Transport::ucx);
}

TEST(Topology, OnOneHostUcxIsTheDefaultOnlyBetweenGpus) {
  const Options staged{.mode = Mode::staged};
  Members members = with_ucx({"x", "y"});
  members[1].host = members[0].host;
  members[0].ucx.has_rdma = members[1].ucx.has_rdma = false;
  EXPECT_EQ(choose(members, staged), Transport::ucx);
  Members contained = members;
  contained[1].memory_domain = "another container";
  EXPECT_EQ(choose(contained, staged), Transport::mpi);
  members[1].ucx.has_cuda_ipc = false;
  EXPECT_EQ(choose(members, staged), Transport::mpi);

  members = with_ucx({"", ""});
  members[1].host = members[0].host;
  EXPECT_EQ(choose(members), Transport::mpi);
}

TEST(Topology, UcxByNameIsRefusedWithTheReasonOfTheRankThatLacksIt) {
  Members members = with_ucx({"", ""});
  members[1].ucx = {.obstacle = "UCX could not be loaded"};
  EXPECT_EQ(choose(members), Transport::mpi);
  EXPECT_THAT([&] { return choose(members, {.transport = Transport::ucx}); },
              throws<PlanError>("but on rank 1, UCX could not be loaded; use mpi"));
}

TEST(Topology, UcxKeepsRingsOnGpusOnlyIfEveryRankCan) {
  Members members = with_ucx({"x", "x", "y"});
  members[1].offers = 1;
  EXPECT_TRUE(has_rings_on_gpus(members, Transport::ucx));
  EXPECT_FALSE(has_rings_on_gpus(members, Transport::mpi));
  EXPECT_THAT(find_ring_groups(members, {}, Transport::ucx), testing::ElementsAre(1, 1, 2));
  members[0].offers = 1;
  EXPECT_THAT(find_ring_groups(members, {}, Transport::ucx), testing::ElementsAre(0, 1, 2))
      << "two trainers of one GPU each have a worker";
  members[0].offers.reset();
  members[2].ucx.has_cuda = false;
  EXPECT_FALSE(has_rings_on_gpus(members, Transport::ucx));
  EXPECT_THAT(find_ring_groups(members, {}, Transport::ucx), testing::ElementsAre(0, 1, 2));
}

TEST(Topology, ARankLoadsUcxOnlyIfItsJobMayRunOnIt) {
  using enum Transport;
  const Member on_host{.host = "a", .address = {"a", 1}};
  const Member on_gpu{.host = "a", .gpu = "x"};
  const Options staged{.mode = Mode::staged};
  EXPECT_FALSE(should_load_ucx(on_host, staged, mpi, automatic));
  EXPECT_FALSE(should_load_ucx(on_gpu, {}, mpi, automatic));
  EXPECT_TRUE(should_load_ucx(on_gpu, staged, mpi, automatic));
  EXPECT_FALSE(should_load_ucx(on_gpu, staged, torch, automatic))
      << "a World without a TCP listener has a backend that the user named";
  EXPECT_TRUE(should_load_ucx(on_host, {.transport = ucx}, mpi, automatic));
  EXPECT_FALSE(should_load_ucx(on_host, {.transport = mpi}, mpi, automatic));
  // A late joiner follows the job.
  EXPECT_TRUE(should_load_ucx(on_host, {}, torch, ucx));
  EXPECT_FALSE(should_load_ucx(on_host, {}, torch, torch));
}

TEST(Topology, RanksOnOneGpuAreFedByTheTrainerAmongThem) {
  Members members = on_gpus({"x", "y", "x", "y", "z"});
  members[2].offers = 1;
  EXPECT_EQ(choose(members), Transport::nccl);
  EXPECT_THAT(find_ring_groups(members, {}, Transport::nccl), testing::ElementsAre(2, 1, 2, 1, 4));

  EXPECT_EQ(choose(members, {.share_rings = false}), Transport::mpi);
  members[0].offers = 1;
  EXPECT_EQ(choose(members), Transport::mpi) << "two ranks of one GPU would both send";
  EXPECT_EQ(obstacle_to_nccl(members, {}), "ranks 0 and 2 share x, and both are trainers");
  members[0].offers.reset();
  members[0].memory_domain = "another container";
  EXPECT_EQ(choose(members), Transport::mpi);
}

TEST(Topology, RanksWithoutGpusShareRingsIfTheyCanMapOneAnother) {
  Members members = on_gpus({"", "", "", "x", "", ""});
  members[4].host = "b";
  members[5].memory_domain = "another container";
  const auto firsts = [&](const Options& options) {
    return find_ring_groups(members, options, Transport::mpi);
  };
  EXPECT_THAT(firsts({}), testing::ElementsAre(0, 0, 0, 3, 4, 5));
  EXPECT_THAT(firsts({.share_rings = false}), testing::ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(Topology, NcclsThatDifferAreNamed) {
  Members members = on_gpus({"x", "y"});
  members[1].nccl = {"NCCL 2.27.5"};
  EXPECT_THAT([&] { return choose(members); },
              throws<PlanError>("rank 0 has NCCL 2.28.9 but rank 1 has NCCL 2.27.5"));
  EXPECT_EQ(choose(members, {.transport = Transport::mpi}), Transport::mpi);
  members[1].gpu = "x";
  EXPECT_EQ(choose(members), Transport::nccl) << "a rank that is fed by another never calls NCCL";
}

TEST(Topology, HowNcclSharesMemoryMustBeAlikeOnlyWithinAHost) {
  Members members = on_gpus({"x", "y", "z"});
  members[0].nccl_on_host = members[1].nccl_on_host = {"NCCL_CUMEM_ENABLE on or unset"};
  members[2].nccl_on_host = {"NCCL_CUMEM_ENABLE=0"};
  members[2].host = "b";
  EXPECT_EQ(choose(members), Transport::nccl);
  members[1].host = "b";
  EXPECT_THAT([&] { return choose(members); }, throws<PlanError>("rank 1 has NCCL_CUMEM_ENABLE on",
                                                                 "rank 2 has NCCL_CUMEM_ENABLE=0"));
}

TEST(Topology, PeersGetEightChannelsOnlyIfEveryNodeAllowsThem) {
  Members members = on_gpus({"w", "x", "y", "z"});
  members[0].switch_links = members[1].switch_links = 18;
  members[2].host = members[3].host = "b";
  EXPECT_EQ(choose_nccl_channels(members, {0, 1, 2, 3}), 2) << "PCIe joins ranks 2 and 3";
  EXPECT_EQ(choose_nccl_channels(members, {0, 1, 2}), 8) << "rank 2 is alone on its node";
  members[2].switch_links = members[3].switch_links = 3;
  EXPECT_EQ(choose_nccl_channels(members, {0, 1, 2, 3}), 2);
  members[2].switch_links = members[3].switch_links = 4;
  EXPECT_EQ(choose_nccl_channels(members, {0, 1, 2, 3}), 8);
}

TEST(Topology, ALoopbackAddressIsRefusedAcrossHosts) {
  Members members = on_gpus({"", ""});
  members[0].address.host = "127.0.0.1";
  members[1].address.host = "192.0.2.1";
  EXPECT_EQ(choose_transport(members, {}, Transport::torch), Transport::torch);
  members[1].host = "b";
  EXPECT_THAT([&] { return choose_transport(members, {}, Transport::torch); },
              throws<UsageError>("is on a", "is on b", "loopback"));
}

TEST(Topology, AStagedUpdateUsesNcclOnlyByName) {
  const Members members = on_gpus({"x", "y"});
  EXPECT_EQ(choose(members, {.mode = Mode::staged}), Transport::mpi);
  EXPECT_EQ(choose(members, {.mode = Mode::staged, .transport = Transport::nccl}), Transport::nccl);
}

TEST(Topology, ListsByRankKeepTheirPlacesAcrossGaps) {
  Members members = on_gpus({"", "", "", "", ""});
  members[3].host = members[4].host = "b";
  members.erase(1);
  using testing::_;
  EXPECT_THAT(number_nodes(members), testing::ElementsAre(0, _, 0, 1, 1));
  EXPECT_THAT(find_ring_groups(members, {}, Transport::mpi), testing::ElementsAre(0, 1, 0, 3, 3));
}

TEST(Topology, SettingsThatDifferAreNamed) {
  const auto compare_with = [](const Options& options) {
    return [=] { check_settings(describe_settings({}), 5, describe_settings(options)); };
  };
  EXPECT_NO_THROW(compare_with({.trace = "its own"})());
  EXPECT_THAT(compare_with({.mode = Mode::staged}),
              throws<PlanError>("rank 5 has the staged mode"));
  EXPECT_THAT(compare_with({.checksums = false}), throws<PlanError>("rank 5 has no checksums"));
  EXPECT_THAT(compare_with({.min_engines = 2}), throws<PlanError>("rank 5 has min_engines = 2"));
}

}  // namespace
}  // namespace weightcast::membership
