#include "membership/seating.hpp"

#include "base/limits.hpp"
#include "membership/members.hpp"

namespace weightcast::membership {
namespace {

using testing::_;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;
using testing::Pair;

/// Their ids count from 0, in the order in which they came.
Applicants in_order(const std::vector<Member>& members) {
  Applicants applicants;
  for (const Member& member : members) {
    applicants.emplace(applicants.size(), member);
  }
  return applicants;
}

std::string conflict_among(const std::vector<Member>& members) {
  return arrange(in_order(members), /*is_elastic=*/false).conflict.value_or("none");
}

std::map<ApplicantId, std::string> displaced_by_last(const std::vector<Member>& members) {
  return find_displaced(in_order(members), members.size() - 1);
}

TEST(Seating, TheTrainerComesFirstAndThenEachEngineByItsNumber) {
  const Seating seating = arrange(
      in_order({engine(8), engine(2, 1, 2), trainer(1, 2, 2), engine(2, 0, 2), trainer(0, 2, 2)}),
      /*is_elastic=*/false);
  EXPECT_THAT(seating.order, ElementsAre(4, 2, 3, 1, 0));
  EXPECT_EQ(seating.conflict, std::nullopt);
  EXPECT_THAT(seating.absent, IsEmpty());
}

TEST(Seating, ThoseWhoAreAbsentAreNamed) {
  EXPECT_THAT(arrange(in_order({trainer(0, 2, 2), engine(6, 0, 2)}), /*is_elastic=*/false).absent,
              ElementsAre("trainer rank 1", "rank 1 of engine 6",
                          "1 of 2 engines (so far, ranks have come from engine 6)"));
}

TEST(Seating, ASeatCannotBeTakenTwice) {
  EXPECT_THAT(conflict_among({trainer(0, 1, 2), engine(4), engine(4)}),
              HasSubstr("two processes joined as rank 0 of engine 4"));
  EXPECT_THAT(conflict_among({trainer(0, 2), engine(0), trainer(0, 2)}),
              HasSubstr("two processes joined as trainer rank 0"));
}

TEST(Seating, SizesAndTheNumberOfEnginesMustBeAgreedAndKept) {
  EXPECT_THAT(conflict_among({trainer(), engine(0, 0, 3), engine(0, 1, 4)}),
              HasSubstr("a size of 3, but rank 1 of engine 0 gives 4"));
  EXPECT_THAT(conflict_among({trainer(0, 2, 1), trainer(1, 2, 3)}),
              HasSubstr("engines = 1, but trainer rank 1 gives 3"));
  EXPECT_THAT(conflict_among({trainer(), engine(8), engine(2)}),
              HasSubstr("more came: engine 2, engine 8"));
  EXPECT_EQ(conflict_among({trainer(0, 1, 2), engine(8), engine(2)}), "none");
}

TEST(Seating, AnElasticWorldLeavesOutSurplusEnginesAndPrefersCompleteOnes) {
  const Seating seating =
      arrange(in_order({trainer(0, 1, 2), engine(0, 0, 2), engine(7), engine(5), engine(9)}),
              /*is_elastic=*/true);
  EXPECT_THAT(seating.order, ElementsAre(0, 3, 2));
  EXPECT_EQ(seating.conflict, std::nullopt);
  EXPECT_THAT(seating.absent, IsEmpty());
}

TEST(Seating, OnlyEnginesWithAllTheirRanksAreComplete) {
  EXPECT_THAT(
      complete_engines(in_order({trainer(), engine(3, 1, 2), engine(1, 0, 2), engine(3, 0, 2)})),
      ElementsAre(ElementsAre(1, 3)));
}

TEST(Seating, ARestartedRankTakesTheSeatOfTheOldOneAlone) {
  EXPECT_THAT(displaced_by_last({engine(0, 0, 2), engine(1, 1, 2), engine(0, 1, 2)}), IsEmpty());
  EXPECT_THAT(displaced_by_last({engine(0, 0, 2), engine(0, 1, 2), engine(0, 1, 2)}),
              ElementsAre(Pair(1, HasSubstr("has been replaced"))));
}

TEST(Seating, AnEngineMayRestartWithAnotherSize) {
  EXPECT_THAT(displaced_by_last({engine(0, 0, 2), engine(0, 1, 2), engine(0, 2, 3)}),
              ElementsAre(Pair(0, HasSubstr("replaced")), Pair(1, HasSubstr("replaced"))));
}

TEST(Seating, SizesThatDisagreeAreRefusedInThatEngineAlone) {
  EXPECT_THAT(displaced_by_last({engine(1), engine(0, 0, 2), engine(0, 1, 3)}),
              ElementsAre(Pair(1, HasSubstr("gives a size of 2")), Pair(2, HasSubstr("gives 3"))));
}

TEST(Seating, ANewProcessBeatsOneFromAnEarlierTrainerWhicheverCameFirst) {
  EXPECT_THAT(displaced_by_last({engine(0), returning(engine(0))}), ElementsAre(Pair(1, _)));
  EXPECT_THAT(displaced_by_last({returning(engine(0)), engine(0)}), ElementsAre(Pair(0, _)));
}

TEST(Seating, ImpossibleSeatsHaveAFlaw) {
  EXPECT_EQ(engine(0, 1, 2).seat.flaw(), std::nullopt);
  EXPECT_THAT(engine(0, 2, 2).seat.flaw(), Optional(HasSubstr("ranks count from 0")));
  EXPECT_THAT(engine(0, -1, 2).seat.flaw(), Optional(HasSubstr("ranks count from 0")));
  EXPECT_THAT(engine(0, 0, 0).seat.flaw(), Optional(HasSubstr("a size of 0")));
  EXPECT_THAT(engine(0, 0, kMaxRanks + 1).seat.flaw(), Optional(HasSubstr("must be from 1")));
  EXPECT_THAT(engine(-1).seat.flaw(), Optional(HasSubstr("no engine -1")));
  EXPECT_THAT(trainer(0, 1, -1).seat.flaw(), Optional(HasSubstr("engines = -1")));
}

}  // namespace
}  // namespace weightcast::membership
