// What a rank learns of the others: their hellos and manifests, in a briefing and then in a
// charter. It gives a Failure, a PlanError, or a roster that is consistent.
#include "fuzz/fuzzer.hpp"
#include "runtime/meeting/directory.hpp"

namespace weightcast::fuzz {
namespace {

using commit::Hello;
using runtime::Directory;

struct News {
  Transport transport = Transport::torch;
  commit::Hellos hellos;
  std::vector<runtime::Replicas> trainers;
  std::vector<runtime::Replicas> rollouts;
  std::optional<commit::Charter> charter = std::nullopt;
  bool shares_rings = true;

  [[nodiscard]] Directory directory() const { return {transport, hellos, trainers, rollouts}; }
};
auto fields(Is<News> auto& it) {
  return std::tie(it.transport, it.hellos, it.trainers, it.rollouts, it.charter, it.shares_rings);
}

void check_roster(const plan::Roster& roster, const commit::Team& team) {
  for (const plan::Roster::Group& group : roster.groups()) {
    for (const int rank : group.ranks) {
      require(team.has(rank) && rank < roster.size());
      require(roster.nodes()[rank] < roster.size());
      require(team.has(roster.engines()[rank]) && team.has(roster.sharing().first(rank)));
      require(roster.group_of(group.side, rank) == &group - roster.groups().data());
    }
  }
}

bool run(const News& news) {
  try {
    Directory directory = runtime::read_briefing(write_briefing(news.directory()));
    if (news.charter) {
      directory.follow(*news.charter);
    }
    const commit::Hellos& hellos = directory.hellos;
    const Options options{.share_rings = news.shares_rings};
    check_roster(
        make_roster(hellos, directory.trainers, directory.rollouts, options, directory.transport),
        commit::form_team(hellos));
    commit::check_settings(hellos);
    std::ignore = commit::form_rules(hellos, options);
    std::ignore = commit::choose_transport(hellos, options, Transport::torch);
    return true;
  } catch (const Failure&) {
    return false;
  } catch (const PlanError&) {
    return false;
  }
}

}  // namespace

Target make_target() {
  const Hello trainer{
      .host = "a", .gpu = "0", .nccl = {"2"}, .is_trainer = true, .settings = {"x"}};
  Hello engine = trainer;
  engine.is_trainer = false;
  engine.is_rollout = true;
  engine.engine = 3;
  const plan::Manifest manifest{{{{"w", DType::int8, {}}, {}}}, {{"w"}}};
  const News founded{.hellos = {{0, trainer}, {1, engine}, {2, engine}},
                     .trainers = {{manifest, {0}}},
                     .rollouts = {{manifest, {1, 2}}}};
  News changed = founded;
  changed.charter = {commit::form_team({{0, trainer}, {4, engine}}),
                     {founded.directory().record({{4, {engine, manifest}}})}};
  return target_of<News, run>({founded, changed});
}

}  // namespace weightcast::fuzz
