#include "membership/admission.hpp"

#include "membership/member_list.hpp"

#include "base/failure.hpp"
#include "membership/members.hpp"

namespace weightcast::membership {
namespace {

using test::throws;

TEST(Admission, TheFirstViewNeedsEnoughEnginesAndGetsATransport) {
  View view = small_job();
  Admission({.min_engines = 2}, Transport::torch).settle(view);
  EXPECT_EQ(view.transport, Transport::torch);
  EXPECT_THAT([&] { Admission({.min_engines = 3}, Transport::mpi).settle(view); },
              throws<PlanError>("min_engines is 3", "only 2"));
  view.remove({1, 2, 3});
  EXPECT_THAT([&] { Admission({}, Transport::mpi).settle(view); },
              throws<PlanError>("no rank is in an engine"));
}

TEST(Admission, AnEngineThatTheTrainerCannotServeIsRefusedEveryTime) {
  Admission admission({}, Transport::mpi);
  admission.check(small_job(), engine_view(4, 7));
  for (const int first : {5, 6}) {
    EXPECT_THROW(admission.check(small_job(), engine_view(first, 8, 1, manifest_of("w", 5))),
                 PlanError);
  }
}

/// Planning unpacks the trainer's manifest, so a job whose manifest is ruined shows who plans.
TEST(Admission, ItPlansOnceForEnginesWithEqualManifests) {
  View ruined = small_job();
  ruined.manifests.begin()->second.clear();
  Admission admission({}, Transport::mpi);
  EXPECT_THROW(admission.check(ruined, engine_view(4, 7)), Failure);
  admission.check(small_job(), engine_view(4, 7));
  EXPECT_NO_THROW(admission.check(ruined, engine_view(5, 8)));
  EXPECT_THROW(admission.check(ruined, engine_view(6, 9, 2)), Failure);
}

TEST(Admission, ALateEngineKeepsTheNumberThatItJoinedWith) {
  View late = engine_view(4, 7);
  late.members.at(4).engine_number = 8;
  EXPECT_THAT([&] { Admission({}, Transport::mpi).check(small_job(), late); },
              throws<PlanError>("must keep the number"));
}

TEST(Admission, AnEngineReplacesNeitherTheTrainersOwnNorOneThatWasStartedInItsPlace) {
  Admission admission({}, Transport::mpi);
  View late = engine_view(4, 1);
  EXPECT_NO_THROW(admission.check(small_job(), late));

  View colocated = small_job();
  colocated.members.at(3).offers = colocated.members.at(0).offers;
  EXPECT_THAT([&] { admission.check(colocated, late); },
              throws<PlanError>("engine 1 is in the trainer's ranks"));
  late.members.at(4).seat.is_returning = true;
  EXPECT_THAT([&] { admission.check(small_job(), late); },
              throws<PlanError>("rank 3 on e has joined as engine 1"));
}

TEST(Admission, ALateEngineMustBeAbleToUseTheJobsTransport) {
  View job = small_job();
  job.transport = Transport::nccl;
  for (auto& [rank, member] : job.members) {
    member.gpu = text("gpu ", rank);
    member.nccl = {"NCCL 2.28.9"};
  }
  View late = engine_view(4, 7);
  late.members.at(4).nccl = {"NCCL 2.28.9"};
  Admission admission({}, Transport::torch);
  EXPECT_THAT([&] { admission.check(job, late); },
              throws<PlanError>("the job runs on NCCL, but rank 4 has no GPU"));

  job.transport = Transport::torch;
  late.members.at(4).address.host = "127.0.0.1";
  EXPECT_THAT([&] { admission.check(job, late); }, throws<UsageError>("loopback"));
}

TEST(Admission, AJobLeavesUcxForALateEngineUnlessItWasAskedFor) {
  const auto give_ucx = [](View& view) {
    for (auto& [rank, member] : view.members) {
      member.gpu = std::to_string(rank);
      member.ucx = {.version = "1.22.0", .has_rdma = true, .has_cuda = true};
    }
  };
  View job = small_job();
  job.transport = Transport::ucx;
  give_ucx(job);
  View able = engine_view(4, 7);
  give_ucx(able);
  View unable = engine_view(5, 8);
  unable.members.at(5).ucx.obstacle = "UCX could not be loaded";

  Admission admission({.mode = Mode::staged}, Transport::torch);
  MemberList members(job, std::nullopt);
  for (const auto& [engine, transport] :
       {std::pair(able, Transport::ucx), {unable, Transport::torch}}) {
    admission.check(members.view(), engine);
    admission.admit(members, engine);
    EXPECT_EQ(members.view().transport, transport);
  }

  EXPECT_THAT(
      [&] { Admission({.transport = Transport::ucx}, Transport::torch).check(job, unable); },
      throws<PlanError>("but on rank 5, UCX could not be loaded"));
}

}  // namespace
}  // namespace weightcast::membership
