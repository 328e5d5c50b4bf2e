// In `small_job`, rank 0 is the trainer, ranks 1 and 2 are engine 0, and rank 3 is engine 1.
#include "membership/member_list.hpp"

#include "membership/members.hpp"

namespace weightcast::membership {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Diagnosis blaming(std::vector<int> ranks, Fault::Kind kind = Fault::Kind::lost) {
  return {{kind, 0, "the reason"}, std::move(ranks)};
}

TEST(MemberList, AnEngineIsDroppedWithAllItsRanksAndEachIsToldOnce) {
  MemberList members(small_job(), 1);
  EXPECT_TRUE(members.try_to_drop(blaming({2})));
  EXPECT_THAT(members.view().ranks(), ElementsAre(0, 3));
  EXPECT_EQ(members.view().epoch, 1);
  const auto evictions = members.take_evictions();
  ASSERT_EQ(evictions.size(), 2);
  EXPECT_THAT(evictions[0].to, ElementsAre(1));
  EXPECT_EQ(evictions[0].message.kind, Fault::Kind::dropped);
  EXPECT_THAT(evictions[0].message.message, HasSubstr("the reason"));
  EXPECT_THAT(members.take_dropped().at(0).ranks, ElementsAre(1, 2));
  EXPECT_THAT(members.take_evictions(), IsEmpty());
  EXPECT_THAT(members.take_dropped(), IsEmpty());
}

TEST(MemberList, NobodyIsDroppedUnlessEveryCulpritMayBe) {
  MemberList members(small_job(), 1);
  EXPECT_FALSE(members.try_to_drop(blaming({1, 3}))) << "no engine would be left";
  EXPECT_FALSE(members.try_to_drop(blaming({0, 3}))) << "the trainer is needed";
  EXPECT_FALSE(members.try_to_drop(blaming({3}, Fault::Kind::hook))) << "the engine is healthy";
  EXPECT_FALSE(members.try_to_drop(blaming({})));
  EXPECT_EQ(members.view().epoch, 0);
  EXPECT_FALSE(MemberList(small_job(), 2).try_to_drop(blaming({3})));
}

TEST(MemberList, WithoutMinEnginesOnlyAnEngineThatLeftOnPurposeIsDropped) {
  for (const Departure how : {Departure::on_purpose, Departure::closed, Departure::died}) {
    MemberList members(small_job(), std::nullopt);
    EXPECT_FALSE(members.may_drop_any());
    members.note_departure(3, how);
    members.note_departure(9, how);
    EXPECT_EQ(members.departed().size(), 1);
    EXPECT_EQ(members.try_to_drop(blaming({3})), how == Departure::on_purpose);
    EXPECT_EQ(members.departed().empty(), how == Departure::on_purpose);
  }
}

TEST(MemberList, AnyFaultDropsAnEngineUntilItIsConfirmed) {
  for (const bool is_confirmed : {false, true}) {
    for (const Diagnosis& diagnosis :
         {blaming({5}, Fault::Kind::hook), blaming({}, Fault::Kind::transport)}) {
      MemberList members(small_job(), std::nullopt);
      members.admit(engine_view(4, 7, 2));
      if (is_confirmed) {
        members.confirm_engines();
      }
      EXPECT_EQ(members.is_provisional(5), !is_confirmed);
      EXPECT_EQ(members.try_to_drop(diagnosis), !is_confirmed);
      EXPECT_EQ(members.take_joined(), is_confirmed ? std::vector{7} : std::vector<int>());
    }
  }
}

TEST(MemberList, AnEngineReplacesTheOneWithItsNumber) {
  MemberList members(small_job(), 2);
  members.admit(engine_view(4, 0));
  EXPECT_THAT(members.view().ranks(), ElementsAre(0, 3, 4));
  EXPECT_THAT(members.take_dropped().at(0).reason, HasSubstr("rank 4 on e has joined as engine 0"));
  EXPECT_THAT(members.take_joined(), ElementsAre(0));
}

TEST(MemberList, AManifestGoesWithTheLastRankThatHasIt) {
  MemberList members(small_job(), 1);
  members.admit(engine_view(4, 7, 1, manifest_of("other")));
  EXPECT_EQ(members.view().manifests.size(), 2);
  members.drop(4, {});
  members.drop(3, {});
  EXPECT_THAT(members.view().manifests, ElementsAre(testing::Pair(testing::_, manifest_of())));
}

}  // namespace
}  // namespace weightcast::membership
