#include "membership/join_service.hpp"

#include "membership/members.hpp"

namespace weightcast::membership {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// A service, and the last message that it has sent to each rank.
class Root {
 public:
  explicit Root(JoinService::Config config) : service(std::move(config)) {}

  void say(int rank, const Message& message) {
    service.hear(rank, message);
    collect();
  }
  void request(int rank, const Member& member, std::optional<Fault> fault = std::nullopt) {
    members_[rank] = member;
    say(rank, JoinRequest{member, member.seat.engine ? std::nullopt : std::optional(manifest_of()),
                          std::move(fault)});
  }
  void describe(int rank, std::optional<Fault> fault = std::nullopt) {
    const Member& member = members_.at(rank);
    say(rank, Description{member, member.seat.engine ? std::optional(manifest_of()) : std::nullopt,
                          std::move(fault)});
  }
  void join(int rank, const Member& member) {
    request(rank, member);
    describe(rank);
  }
  void lose(int rank) {
    service.note_departure(rank);
    collect();
  }

  /// "nothing", "config", "initial", "late", or the reason for a rejection.
  [[nodiscard]] std::string state(int rank) const {
    if (!last.contains(rank)) {
      return "nothing";
    }
    if (const auto* accepted = std::get_if<Accepted>(&last.at(rank))) {
      return accepted->is_initial ? "initial" : "late";
    }
    const auto* rejected = std::get_if<Rejected>(&last.at(rank));
    return rejected != nullptr ? rejected->fault.message : "config";
  }
  [[nodiscard]] std::vector<std::string> states(int ranks) const {
    std::vector<std::string> all(ranks);
    std::ranges::generate(all, [&, rank = 0]() mutable { return state(rank++); });
    return all;
  }
  [[nodiscard]] std::vector<std::vector<int>> waiting() const {
    std::vector<std::vector<int>> engines;
    std::ranges::transform(service.waiting_engines(), std::back_inserter(engines), &View::ranks);
    return engines;
  }

  JoinService service;
  std::map<int, Message> last;

 private:
  void collect() {
    for (const auto& [ranks, message] : service.take_outbox()) {
      for (const int rank : ranks) {
        last.insert_or_assign(rank, message);
      }
    }
  }

  std::map<int, Member> members_;
};

/// An elastic job that has formed with trainer rank 0, and with rank 1 as engine 0.
Root formed_job() {
  Root root({.size = 2, .required = 1, .engines = 1});
  root.join(0, trainer());
  root.join(1, engine(0));
  EXPECT_THAT(root.states(2), Each("initial"));
  return root;
}

TEST(JoinService, TheJobFormsOnceEveryRankHasDescribedItself) {
  Root root({.size = 3, .required = 3, .settings = {"x"}, .settle = [](View& it) {
               it.transport = Transport::nccl;
             }});
  root.request(0, engine(0));
  root.request(2, trainer(1, 2));
  EXPECT_THAT(root.states(3), Each("nothing"));
  root.request(1, trainer(0, 2));
  const auto config = std::get<JobConfig>(root.last.at(0));
  EXPECT_EQ(config.coordinator, 1) << "the first trainer rank";
  EXPECT_EQ(config.coordinator_name, "rank 1 on t");
  EXPECT_THAT(config.settings, ElementsAre("x"));
  EXPECT_THAT(config.offers, ElementsAre(manifest_of())) << "replicas share one";

  root.describe(1);
  root.describe(0);
  EXPECT_THAT(root.states(3), Each("config"));
  root.describe(2);
  EXPECT_THAT(root.states(3), Each("initial"));
  EXPECT_EQ(std::get<Accepted>(root.last.at(0)).transport, Transport::nccl);
  EXPECT_THAT(std::get<Accepted>(root.last.at(0)).view, IsEmpty());
  EXPECT_THAT(unpack_view(std::get<Accepted>(root.last.at(1)).view).ranks(), ElementsAre(0, 1, 2));
  EXPECT_THAT(root.service.waiting_ranks(), IsEmpty());
}

TEST(JoinService, AllInitialRanksGetTheFaultThatIsLikeliestToBeTheCause) {
  Root root({.size = 3, .required = 3});
  root.request(0, trainer(), Fault{Fault::Kind::transport, 0, "an effect"});
  root.request(1, engine(0), Fault{Fault::Kind::usage, 1, "the cause"});
  EXPECT_THAT(root.states(3), Each("nothing"));
  root.request(2, engine(1));
  EXPECT_THAT(root.states(3), Each("the cause"));
}

TEST(JoinService, AJobThatCannotWorkIsRefusedEverywhere) {
  Root untrained({.size = 1, .required = 1});
  untrained.request(0, engine(0));
  EXPECT_THAT(untrained.state(0), HasSubstr("no rank is a trainer"));

  Root root(
      {.size = 2, .required = 1, .engines = 1, .settle = [](View&) { throw PlanError("unfit"); }});
  root.join(0, trainer());
  root.request(5, engine(3));
  root.join(1, engine(0));
  EXPECT_THAT(root.states(2), Each("unfit"));
  EXPECT_EQ(root.state(5), "unfit");
}

TEST(JoinService, EveryoneHearsWhoIsAbsent) {
  Root root({.size = 3, .required = 3});
  root.request(0, trainer());
  root.request(2, engine(1));
  root.say(2, JoinAbort{.waited = 5});
  EXPECT_THAT(root.states(3), Each(HasSubstr("rank 1 did not join within 5 s")));

  Root elastic({.size = 3, .required = 1, .engines = 2});
  elastic.join(0, trainer());
  elastic.join(1, engine(0));
  elastic.say(0, JoinAbort{.waited = 5});
  EXPECT_THAT(elastic.states(3), Each(HasSubstr("1 of 2 engines did not join")));
}

TEST(JoinService, ARequiredRankThatDiesOrGivesUpFailsAll) {
  Root root({.size = 2, .required = 2});
  root.request(0, trainer());
  root.lose(1);
  EXPECT_THAT(root.state(0), HasSubstr("rank 1 has left or died"));

  Root other({.size = 2, .required = 2});
  other.say(1, JoinAbort{Fault{Fault::Kind::hook, 1, "interrupted"}});
  EXPECT_THAT(other.states(2), Each("interrupted"));
}

TEST(JoinService, AnElasticJobFormsWithAnotherEngineIfOneDies) {
  Root root({.size = 3, .required = 1, .engines = 1});
  root.join(0, trainer());
  root.join(1, engine(0, 0, 2));
  root.lose(2);
  root.join(3, engine(4));
  EXPECT_THAT(root.states(4), ElementsAre("initial", "late", "nothing", "initial"));
}

TEST(JoinService, EnginesBeyondThoseAwaitedBecomeLateOnes) {
  Root root({.size = 2, .required = 1, .engines = 1});
  root.request(0, trainer());
  root.join(2, engine(0));
  root.join(1, engine(5));
  root.describe(0);
  EXPECT_THAT(root.states(3), ElementsAre("initial", "initial", "late"));
  EXPECT_THAT(root.waiting(), ElementsAre(ElementsAre(2)));
}

TEST(JoinService, ALateEngineIsOfferedOnceAllItsRanksAreDescribed) {
  Root root = formed_job();
  root.join(2, engine(1, 1, 2));
  root.request(3, engine(1, 0, 2));
  EXPECT_EQ(root.state(2), "late");
  EXPECT_EQ(root.state(3), "config");
  EXPECT_THAT(root.waiting(), IsEmpty());
  root.describe(3);
  EXPECT_THAT(root.waiting(), ElementsAre(ElementsAre(2, 3)));
  EXPECT_TRUE(root.service.take(root.service.waiting_engines().front()));
  EXPECT_THAT(root.service.waiting_ranks(), IsEmpty());
}

TEST(JoinService, AnEngineThatLosesARankIsNotTakenUntilThatSeatIsFilled) {
  Root root = formed_job();
  root.join(2, engine(1, 0, 2));
  root.join(3, engine(1, 1, 2));
  const View offered = root.service.waiting_engines().front();
  root.lose(3);
  EXPECT_FALSE(root.service.take(offered));
  root.join(4, engine(1, 1, 2));
  EXPECT_THAT(root.waiting(), ElementsAre(ElementsAre(2, 4)));
}

TEST(JoinService, ARestartedRankDisplacesTheOneThatWaits) {
  Root root = formed_job();
  root.join(2, engine(1));
  root.join(3, engine(1));
  EXPECT_EQ(std::get<Rejected>(root.last.at(2)).fault.kind, Fault::Kind::dropped);
  EXPECT_THAT(root.waiting(), ElementsAre(ElementsAre(3)));
}

TEST(JoinService, ALateRankFailsAlone) {
  Root root = formed_job();
  root.request(2, engine(1), Fault{Fault::Kind::usage, 2, "bad options"});
  root.request(3, engine(2));
  root.describe(3, Fault{Fault::Kind::plan, 3, "bad layout"});
  root.request(4, trainer());
  root.join(5, engine(3));
  root.say(5, JoinAbort{Fault{Fault::Kind::hook, 5, "interrupted"}});
  EXPECT_THAT(root.states(5), ElementsAre("initial", "initial", "bad options", "bad layout",
                                          HasSubstr("give it no Trainer")));
  EXPECT_THAT(root.service.waiting_ranks(), IsEmpty());
}

}  // namespace
}  // namespace weightcast::membership
