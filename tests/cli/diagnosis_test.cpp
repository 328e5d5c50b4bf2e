#include "cli/doctor/diagnosis.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <set>

#include "base/text.hpp"

namespace weightcast::cli {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

std::vector<std::string> lines_of(const std::vector<Finding>& findings) {
  std::vector<std::string> lines;
  lines.reserve(findings.size());
  for (const Finding& it : findings) {
    lines.push_back((it.severity == Finding::Severity::error ? "E " : "W ") + it.message);
  }
  return lines;
}

/// Four healthy ranks, but for what `spoil` does to rank 2.
std::vector<std::string> findings_with(const std::function<void(RankInfo&)>& spoil) {
  std::vector<RankInfo> infos;
  for (int rank = 0; rank < 4; ++rank) {
    const Setup setup{"1.0.0", "2.14.0", true, "2.28.9", "13.0", {{text("GPU-", rank), "H100"}}};
    infos.push_back({text("host", rank / 2), 16, "Open MPI v5", setup, true});
  }
  spoil(infos[2]);
  return lines_of(diagnose(infos));
}

TEST(Diagnosis, HealthyRanksHaveNoFindings) {
  EXPECT_THAT(findings_with([](RankInfo&) {}), IsEmpty());
}

TEST(Diagnosis, EachFaultIsOneFindingThatNamesItsRank) {
  const std::vector<std::pair<std::function<void(RankInfo&)>, const char*>> cases = {
      {[](RankInfo& it) { it.setup.nccl = "2.27.3"; },
       "E NCCL differs: 2.28.9 on ranks 0-1, 3; 2.27.3 on rank 2."},
      {[](RankInfo& it) { it.setup.weightcast = "0.9.0"; }, "E weightcast differs"},
      {[](RankInfo& it) { it.setup.ucx = {.version = "1.22", .has_rdma = true, .has_cuda = true}; },
       "W UCX differs: none on ranks 0-1, 3; 1.22 with RDMA, CUDA on rank 2."},
      {[](RankInfo& it) { it.mpi = "Open MPI v4"; }, "E MPI differs"},
      {[](RankInfo& it) { it.setup = {"1.0.0", "2.14.0", true}; },
       "E rank 2: weightcast was built"},
      {[](RankInfo& it) { it.setup.torch = "2.13.0"; }, "W torch differs"},
      {[](RankInfo& it) { it.setup.torch_has_cuda = it.torch_sees_gpu = false; },
       "W rank 2: there is a GPU, but"},
      {[](RankInfo& it) { it = {"host1", 16, it.mpi, {"1.0.0", "2.14.0", true}}; },
       "W rank 2: no GPU is visible"},
      {[](RankInfo& it) { it.setup.gpus[0].uuid = "GPU-3"; }, "W ranks 2-3: on a GPU with another"},
      {[](RankInfo& it) { it.setup.gpus[0].model = "A100"; }, "W The GPU differs"},
      {[](RankInfo& it) { it.setup.driver = "12.8"; }, "W The driver's CUDA differs"},
      {[](RankInfo& it) { it.cores = 1; }, "W rank 2: one core"},
      {[](RankInfo& it) { it.variables["NCCL_X"] = "1"; },
       "W NCCL_X differs: unset on ranks 0-1, 3"},
  };
  for (const auto& [spoil, expected] : cases) {
    EXPECT_THAT(findings_with(spoil), ElementsAre(StartsWith(expected)));
  }
}

TEST(Diagnosis, ALinkIsComparedOnlyWithItsKind) {
  const std::vector<Link> links = {
      {0, 1, false, "nccl", 300e9}, {0, 2, true, "nccl", 50e9},
      {2, 0, true, "nccl", 26e9},   {1, 3, true, "nccl", 24e9},
      {3, 0, true, "mpi", 1e9},     {3, 1, true, "", 0, "no route", true}};
  EXPECT_THAT(lines_of(diagnose(links, {"a", "a", "b", "b"})),
              ElementsAre(StartsWith("W The link from rank 1 on a to rank 3 on b carries 192"),
                          testing::MatchesRegex(
                              "E The link from rank 3 .*, in staged mode, failed.* no route")));
}

void expect_independent(const std::vector<Link>& round, const std::vector<std::string>& hosts) {
  std::set<int> ranks;
  std::set<std::string> networks;
  for (const Link& link : round) {
    EXPECT_EQ(link.between_hosts, hosts[link.from] != hosts[link.to]);
    for (const int end : {link.from, link.to}) {
      EXPECT_TRUE(ranks.insert(end).second);
      EXPECT_TRUE(!link.between_hosts || networks.insert(hosts[end]).second);
    }
  }
}

TEST(Rounds, EveryRankSendsAndReceivesOnceOverEachKindOfLinkThatItHas) {
  for (int job = 0; job < 25; ++job) {
    const int count = 1 + (job / 5);
    const int each = 1 + (job % 5);
    std::vector<std::string> hosts(std::size_t{1} * count * each);
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      hosts[rank] = text(rank % count);
    }
    std::vector<int> sent(hosts.size());
    std::vector<int> received(hosts.size());
    for (const std::vector<Link>& round : plan_rounds(hosts)) {
      expect_independent(round, hosts);
      for (const Link& link : round) {
        ++sent[link.from];
        ++received[link.to];
      }
    }
    EXPECT_THAT(sent, testing::Each((count > 1 ? 1 : 0) + (each > 1 ? 1 : 0)));
    EXPECT_EQ(received, sent);
  }
}

}  // namespace
}  // namespace weightcast::cli
