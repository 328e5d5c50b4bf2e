#include "commit/hello.hpp"

#include <gtest/gtest.h>

#include "base/throws.hpp"
#include "weightcast/error.hpp"

namespace weightcast::commit {
namespace {

using test::throws;

Hellos on_gpus(const std::vector<std::string>& gpus) {
  Hellos hellos;
  for (int rank = 0; rank < std::ssize(gpus); ++rank) {
    hellos[rank] = {.host = "a", .gpu = gpus[rank], .nccl = {"NCCL 2.28.9"}};
  }
  return hellos;
}

Transport choose(const Hellos& hellos, const Options& options = {}) {
  return choose_transport(hellos, options, Transport::mpi);
}

TEST(Hello, NcclIsTheDefaultOnlyIfEveryRankHasAGpu) {
  EXPECT_EQ(choose(on_gpus({"x", "y"})), Transport::nccl);
  EXPECT_EQ(choose(on_gpus({"x", ""})), Transport::mpi);
  EXPECT_EQ(choose(on_gpus({"x", "y"}), {.transport = Transport::mpi}), Transport::mpi);
  EXPECT_THAT([] { return choose(on_gpus({"x", ""}), {.transport = Transport::nccl}); },
              throws<PlanError>("rank 1 has no GPU"));
  EXPECT_THAT([] { return choose(on_gpus({"x", ""}), {.transport = Transport::torch}); },
              throws<PlanError>("not launched with it; use mpi"));
}

TEST(Hello, RanksOnOneGpuAreFedByTheTrainerAmongThem) {
  Hellos hellos = on_gpus({"x", "y", "x", "y", "z"});
  hellos[2].is_trainer = true;
  EXPECT_EQ(choose(hellos), Transport::nccl);
  EXPECT_THAT(find_ring_groups(hellos, {}, Transport::nccl), testing::ElementsAre(2, 1, 2, 1, 4));

  EXPECT_EQ(choose(hellos, {.share_rings = false}), Transport::mpi);
  hellos[0].is_trainer = true;
  EXPECT_EQ(choose(hellos), Transport::mpi) << "two ranks of one GPU would both send";
  EXPECT_EQ(obstacle_to_nccl(hellos, {}), "ranks 0 and 2 share x, and both are trainers");
  hellos[0].is_trainer = false;
  hellos[0].memory_domain = "another container";
  EXPECT_EQ(choose(hellos), Transport::mpi);
}

TEST(Hello, RanksWithoutGpusShareRingsIfTheyCanMapOneAnother) {
  Hellos hellos = on_gpus({"", "", "", "x", "", ""});
  hellos[4].host = "b";
  hellos[5].memory_domain = "another container";
  const auto firsts = [&](const Options& options) {
    return find_ring_groups(hellos, options, Transport::mpi);
  };
  EXPECT_THAT(firsts({}), testing::ElementsAre(0, 0, 0, 3, 4, 5));
  EXPECT_THAT(firsts({.share_rings = false}), testing::ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(Hello, NcclsThatDifferAreNamed) {
  Hellos hellos = on_gpus({"x", "y"});
  hellos[1].nccl = {"NCCL 2.27.5"};
  EXPECT_THAT([&] { return choose(hellos); },
              throws<PlanError>("rank 0 has NCCL 2.28.9 but rank 1 has NCCL 2.27.5"));
  EXPECT_EQ(choose(hellos, {.transport = Transport::mpi}), Transport::mpi);
  hellos[1].gpu = "x";
  EXPECT_EQ(choose(hellos), Transport::nccl) << "a rank that is fed by another never calls NCCL";
}

TEST(Hello, HowNcclSharesMemoryMustBeAlikeOnlyWithinAHost) {
  Hellos hellos = on_gpus({"x", "y", "z"});
  hellos[0].nccl_on_host = hellos[1].nccl_on_host = {"NCCL_CUMEM_ENABLE on or unset"};
  hellos[2].nccl_on_host = {"NCCL_CUMEM_ENABLE=0"};
  hellos[2].host = "b";
  EXPECT_EQ(choose(hellos), Transport::nccl);
  hellos[1].host = "b";
  EXPECT_THAT([&] { return choose(hellos); }, throws<PlanError>("rank 1 has NCCL_CUMEM_ENABLE on",
                                                                "rank 2 has NCCL_CUMEM_ENABLE=0"));
}

TEST(Hello, PeersGetEightChannelsOnlyIfEveryNodeAllowsThem) {
  Hellos hellos = on_gpus({"w", "x", "y", "z"});
  hellos[0].switch_links = hellos[1].switch_links = 18;
  hellos[2].host = hellos[3].host = "b";
  EXPECT_EQ(choose_nccl_channels(hellos, {0, 1, 2, 3}), 2) << "PCIe joins ranks 2 and 3";
  EXPECT_EQ(choose_nccl_channels(hellos, {0, 1, 2}), 8) << "rank 2 is alone on its node";
  hellos[2].switch_links = hellos[3].switch_links = 3;
  EXPECT_EQ(choose_nccl_channels(hellos, {0, 1, 2, 3}), 2);
  hellos[2].switch_links = hellos[3].switch_links = 4;
  EXPECT_EQ(choose_nccl_channels(hellos, {0, 1, 2, 3}), 8);
}

TEST(Hello, TheFirstTrainerLeadsAndUnnumberedEnginesStandAlone) {
  Hellos hellos = on_gpus({"", "", "", "", ""});
  EXPECT_THAT([&] { return form_rules(hellos, {}); }, throws<PlanError>("no rank is a trainer"));
  hellos[2].is_trainer = hellos[3].is_trainer = true;
  EXPECT_THAT([&] { return form_rules(hellos, {}); }, throws<PlanError>("no rank is in an engine"));
  hellos[0].is_rollout = hellos[1].is_rollout = hellos[4].is_rollout = true;
  hellos[1].engine = hellos[4].engine = 0;
  hellos[2].nonce = 77;
  const Rules rules = form_rules(hellos, {.min_engines = 2});
  EXPECT_EQ(rules.coordinator, 2);
  EXPECT_EQ(rules.job, 77);
  EXPECT_THAT([&] { return form_rules(hellos, {.min_engines = 3}); },
              throws<PlanError>("min_engines is 3", "only 2"));

  const Team team = form_team(hellos);
  EXPECT_THAT(team.ranks_of(0), testing::ElementsAre(0));
  EXPECT_THAT(team.ranks_of(1), testing::ElementsAre(1, 4));
  EXPECT_EQ(team.count_engines(), 2);
}

TEST(Hello, AStagedUpdateUsesNcclOnlyByName) {
  const Hellos hellos = on_gpus({"x", "y"});
  EXPECT_EQ(choose(hellos, {.mode = Mode::staged}), Transport::mpi);
  EXPECT_EQ(choose(hellos, {.mode = Mode::staged, .transport = Transport::nccl}), Transport::nccl);
}

TEST(Hello, ListsByRankKeepTheirPlacesAcrossGaps) {
  Hellos hellos = on_gpus({"", "", "", "", ""});
  hellos[3].host = hellos[4].host = "b";
  hellos.erase(1);
  using testing::_;
  EXPECT_THAT(number_nodes(hellos), testing::ElementsAre(0, _, 0, 1, 1));
  EXPECT_THAT(find_ring_groups(hellos, {}, Transport::mpi), testing::ElementsAre(0, 1, 0, 3, 3));
}

TEST(Hello, SettingsThatDifferAreNamed) {
  const auto compare_with = [](const Options& options) {
    return [=] {
      check_settings({{0, {.host = "a", .settings = describe_settings({})}},
                      {5, {.host = "b", .settings = describe_settings(options)}}});
    };
  };
  EXPECT_NO_THROW(compare_with({.trace = "its own"})());
  EXPECT_THAT(compare_with({.mode = Mode::staged}),
              throws<PlanError>("rank 5 has the staged mode"));
  EXPECT_THAT(compare_with({.checksums = false}), throws<PlanError>("rank 5 has no checksums"));
  EXPECT_THAT(compare_with({.min_engines = 2}), throws<PlanError>("rank 5 has min_engines = 2"));
}

}  // namespace
}  // namespace weightcast::commit
