#include "protocol/hello.hpp"

#include <gtest/gtest.h>

#include "base/throws.hpp"
#include "weightcast/error.hpp"

namespace weightcast::protocol {
namespace {

using test::throws;

std::vector<Hello> on_gpus(const std::vector<std::string>& gpus) {
  std::vector<Hello> hellos;
  hellos.reserve(gpus.size());
  for (const std::string& gpu : gpus) {
    hellos.push_back({.host = "a", .gpu = gpu, .has_nccl = true});
  }
  return hellos;
}

TEST(Hello, NcclIsTheDefaultOnlyIfEveryRankHasItsOwnGpu) {
  EXPECT_EQ(choose_transport(on_gpus({"x", "y"}), Transport::automatic), Transport::nccl);
  EXPECT_EQ(choose_transport(on_gpus({"x", "x"}), Transport::automatic), Transport::mpi);
  EXPECT_EQ(choose_transport(on_gpus({"x", ""}), Transport::automatic), Transport::mpi);
  EXPECT_EQ(choose_transport(on_gpus({"x", "y"}), Transport::mpi), Transport::mpi);
  EXPECT_THAT([] { return choose_transport(on_gpus({"x", ""}), Transport::nccl); },
              throws<PlanError>("rank 1 has no GPU"));
}

TEST(Hello, TheFirstTrainerLeadsAndUnnumberedEnginesStandAlone) {
  std::vector<Hello> hellos = on_gpus({"", "", "", "", ""});
  EXPECT_THAT([&] { return form_team(hellos, {}); }, throws<PlanError>("no rank is a trainer"));
  hellos[2].trainer = hellos[3].trainer = "t";
  EXPECT_THAT([&] { return form_team(hellos, {}); }, throws<PlanError>("no rank is in an engine"));
  hellos[0].rollout = hellos[1].rollout = hellos[4].rollout = "r";
  hellos[1].engine = hellos[4].engine = 0;
  const Team team = form_team(hellos, {});
  EXPECT_EQ(team.coordinator, 2);
  EXPECT_THAT(team.engines, testing::ElementsAre(0, 1, 2, 3, 1));
}

}  // namespace
}  // namespace weightcast::protocol
