#include "commit/simulation/schedule.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace weightcast::commit::simulation {
namespace {

Blueprint draw_blueprint(std::uint64_t seed) {
  test::Dice dice(~seed);
  Blueprint blueprint{.trainers = dice.between(1, 3),
                      .engines = {},
                      .colocated = dice.one_in(6),
                      .mode = dice.one_in(2) ? Mode::staged : Mode::in_place,
                      .seed = seed};
  for (int left = dice.between(blueprint.colocated ? 0 : 1, 4); left > 0; --left) {
    blueprint.engines.push_back(dice.one_in(2) ? 1 : dice.between(2, 3));
  }
  const int engines = std::ssize(blueprint.engines) + (blueprint.colocated ? 1 : 0);
  if (!dice.one_in(3)) {
    blueprint.min_engines = dice.one_in(2) ? 1 : dice.between(1, engines);
  }
  blueprint.streams = !dice.one_in(4);
  return blueprint;
}

Role role_of(const Rank& rank) {
  if (rank.mate.is_trainer) {
    return rank.id() == 0 ? Role::coordinator : Role::trainer;
  }
  return rank.is_newcomer() ? Role::newcomer : Role::engine;
}

class Schedule {
 public:
  /// The arguments must outlive it.
  Schedule(const Blueprint& blueprint, Cluster& cluster, Coverage& coverage)
      : blueprint_(blueprint), cluster_(cluster), coverage_(coverage) {}

  void run() {
    cluster_.scene.wires_break = dice_.one_in(2);
    cluster_.scene.note(0, "leads ", blueprint_.trainers, " trainer ranks of ",
                        cluster_.ranks.size(),
                        blueprint_.mode == Mode::staged ? ", staged" : ", in place",
                        ", with min_engines ", blueprint_.min_engines.value_or(0));
    for (int left = dice_.between(1, 4); left > 0 && !cluster_[0].is_gone(); --left) {
      run_attempt();
    }
    cluster_.run_until([&] { return cluster_.scene.now >= calm_from_; });
    cluster_.settle();
    heal();
    for (const Rank& rank : cluster_.ranks) {
      for (const Outcome& outcome : rank.outcomes) {
        coverage_.count(outcome);
      }
    }
  }

 private:
  /// It strikes some ticks after the coordinator orders that phase, or else as the victim begins
  /// it.
  struct Plot {
    Mishap mishap;
    int victim;
    Phase phase;
    std::optional<int> ticks;
  };

  void run_attempt() {
    if (dice_.one_in(3)) {
      join(dice_.between(0, 4));
    }
    if (dice_.one_in(2)) {
      pick_rank().release();
    }
    if (dice_.one_in(20)) {
      Rank& late = cluster_[dice_.between(0, blueprint_.trainers - 1)];
      late.train(draw_end());
      blame(late, /*survivable=*/false);
    }
    const Request request = draw_request();
    cluster_.request(request);
    for (int left = dice_.pick<int>({0, 1, 1, 1, 2, 2, 3}); left > 0; --left) {
      plots_.push_back(draw_plot(request));
    }
    for (Rank& rank : cluster_.ranks) {
      rank.on_order = [this, &rank](const Order& order, Answer&) {
        strike(order.phase, [&](const Plot& it) { return !it.ticks && it.victim == rank.id(); });
      };
    }

    cluster_.run_until([&] {
      if (const auto position = cluster_.referee.position()) {
        const auto ticks = (cluster_.scene.now - position->since) / kTick;
        strike(position->phase, [&](const Plot& it) { return it.ticks == ticks; });
      }
      return cluster_[0].outcomes.size() >= cluster_.scene.requests.size() || cluster_[0].is_gone();
    });
    plots_.clear();
    if (!cluster_[0].is_gone()) {
      judge(cluster_[0].outcomes.back());
    }
    if (dice_.one_in(8)) {
      befall(static_cast<Mishap>(dice_.between(0, static_cast<int>(Mishap::leave))), pick_rank());
    }
  }

  void join(int number) {
    harmed_numbers_.insert(number);  // an engine with that number is replaced
    cluster_.join(number, dice_.between(1, 2));
  }

  Request draw_request() {
    const int lot = dice_.between(0, 11);
    if (lot < 3) {
      return {.kind = lot == 0 ? Request::Kind::errand : Request::Kind::check};
    }
    return lot < 5 ? Request{.subset = dice_.pick<std::vector<std::string>>({{"0"}, {"0", "2"}})}
                   : Request{};
  }

  /// Each role is as likely as any other that there is.
  Rank& pick_rank() {
    std::vector<Rank*> candidates;
    while (candidates.empty()) {
      const auto role = static_cast<Role>(dice_.between(0, kRoles - 1));
      for (Rank& rank : cluster_.ranks) {
        if (role_of(rank) == role) {
          candidates.push_back(&rank);
        }
      }
    }
    return *dice_.pick(candidates);
  }

  /// The last phase comes up twice as often as the others, since the fewest updates reach it.
  Phase draw_phase() {
    const auto course = course_of(blueprint_.mode);
    const auto last = static_cast<int>(course.size()) - 1;
    return course.at(std::min<int>(dice_.between(0, last + 1), last));
  }

  Plot draw_plot(const Request& request) {
    Plot plot{.mishap = static_cast<Mishap>(dice_.between(0, kMishaps - 1)),
              .victim = pick_rank().id(),
              .phase = draw_phase(),
              .ticks = std::nullopt};
    if (plot.mishap == Mishap::damage) {
      plot.phase = Phase::transfer;
    } else if (plot.mishap == Mishap::broken_connection) {
      plot.phase = dice_.pick<Phase>({Phase::connect, Phase::handshake, Phase::transfer});
    } else if (request.kind != Request::Kind::update) {
      plot.phase = request.kind == Request::Kind::errand || dice_.one_in(4) ? Phase::prepare
                                                                            : Phase::compare;
    }
    if (plot.mishap < Mishap::stuck && !dice_.one_in(3)) {
      plot.ticks = dice_.between(0, plot.phase == Phase::transfer ? 8 : 3);
    }
    return plot;
  }

  /// Often near a deadline, where the races are.
  Time draw_end() {
    const int timeout = kTimeout / kTick;
    const int ticks = dice_.pick<int>({dice_.between(1, timeout), timeout + dice_.between(-6, 6),
                                       dice_.between(timeout, 3 * timeout)});
    const Time end = cluster_.scene.now + (ticks * kTick);
    calm_from_ = std::max(calm_from_, end);
    return end;
  }

  void strike(Phase phase, const std::function<bool(const Plot&)>& is_due) {
    std::erase_if(plots_, [&](const Plot& plot) {
      Rank& victim = cluster_[plot.victim];
      if (plot.phase != phase || !is_due(plot) || !victim.is_running() || victim.is_gone()) {
        return false;
      }
      coverage_.mishaps.emplace(blueprint_.mode, phase, plot.mishap, role_of(victim));
      befall(plot.mishap, victim);
      return true;
    });
  }

  void befall(Mishap mishap, Rank& victim) {
    cluster_.scene.note(victim.id(), "suffers: ", name_of(mishap));
    blame(victim, is_survivable(mishap, role_of(victim)));
    coordinator_was_cut_ |= mishap == Mishap::cut && victim.id() == 0;
    switch (mishap) {
      case Mishap::crash:
      case Mishap::reported_crash:
        victim.crash(mishap == Mishap::reported_crash);
        break;
      case Mishap::freeze:
        victim.freeze(draw_end());
        break;
      case Mishap::final_freeze:
        victim.freeze(kNever);
        break;
      case Mishap::cut:
        cluster_.scene.network.isolate(victim.id(), draw_end());
        break;
      case Mishap::delay:
        delay(victim.id() == 0 ? pick_rank() : victim);
        break;
      case Mishap::withdrawal:
        victim.withdraw();
        break;
      case Mishap::breakdown:
        victim.break_down();
        break;
      case Mishap::leave:
        victim.leave(dice_.one_in(2));
        break;
      case Mishap::stuck:
        victim.stick(draw_end());
        break;
      case Mishap::failure:
        victim.fail();
        break;
      case Mishap::damage:
        victim.damage_buckets();
        break;
      case Mishap::broken_connection:
        victim.break_connection();
        break;
    }
  }

  /// Whether an attempt must succeed in spite of it, if enough engines are left. A delay and a
  /// leave may take effect only when a newcomer has become a veteran.
  [[nodiscard]] bool is_survivable(Mishap mishap, Role role) const {
    const bool loses_it =
        mishap <= Mishap::cut || mishap == Mishap::leave || mishap == Mishap::stuck;
    return (role == Role::newcomer && mishap != Mishap::delay && mishap != Mishap::leave) ||
           (role >= Role::engine && loses_it && blueprint_.min_engines);
  }

  void delay(const Rank& far_end) {
    const int other = far_end.id();
    const bool is_outward = dice_.one_in(2);
    blame(far_end, /*survivable=*/true);
    if (other != 0) {
      cluster_.scene.network.delay(is_outward ? 0 : other, is_outward ? other : 0, draw_end());
    }
  }

  void blame(const Rank& rank, bool survivable) {
    ++mishaps_;
    harmed_ranks_.insert(rank.id());
    if (rank.mate.engine_number && !rank.mate.is_trainer) {
      harmed_numbers_.insert(*rank.mate.engine_number);
    }
    all_survivable_ &= survivable;
  }

  /// The promises that depend on what went wrong.
  void judge(const Outcome& outcome) {
    // A coordinator that is cut off cannot tell that from the silence of the others. It spares them
    // if they all fall silent together, unless it has an engine of its own to go on with.
    if (coordinator_was_cut_ && (blueprint_.colocated || mishaps_ > 1)) {
      return;
    }
    int unharmed = 0;
    for (const Rank& rank : cluster_.ranks) {
      if (rank.mate.engine == rank.id() && cluster_.referee.is_founder(rank.id()) &&
          (rank.mate.is_trainer || !harmed_numbers_.contains(*rank.mate.engine_number))) {
        require(cluster_.referee.team().has(rank.id()), "engine ", rank.id(),
                " was dropped for no fault of its own");
        ++unharmed;
      }
    }
    if (all_survivable_ && unharmed >= blueprint_.min_engines.value_or(1)) {
      require(!outcome.fault, "only engines that it can do without failed, yet so did the attempt");
      coverage_.count("finished without an engine", !outcome.stats.dropped.empty());
    }
    if (outcome.fault && outcome.fault->kind == Fault::Kind::lost && !coordinator_was_cut_) {
      require(outcome.fault->rank == 0 || harmed_ranks_.contains(outcome.fault->rank), "rank ",
              outcome.fault->rank, " is blamed for another's fault");
    }
  }

  /// Engines are restarted only if the rules need them. Then one full update mends all.
  void heal() {
    if (std::ranges::any_of(cluster_.ranks,
                            [](const Rank& it) { return it.mate.is_trainer && it.is_gone(); })) {
      return;
    }
    std::map<int, int> latest;  // by number
    for (const Rank& rank : cluster_.ranks) {
      if (rank.mate.engine) {
        latest[*rank.mate.engine_number] = *rank.mate.engine;
      }
    }
    std::set<int> broken;
    for (const Rank& rank : cluster_.ranks) {
      if (rank.is_gone() && latest[*rank.mate.engine_number] == rank.mate.engine) {
        broken.insert(*rank.mate.engine_number);
      }
    }
    const auto whole = std::ssize(latest) - std::ssize(broken);
    if (!blueprint_.min_engines || whole < *blueprint_.min_engines) {
      for (const int number : std::exchange(broken, {})) {
        latest[number] = cluster_.join(number, 1);
      }
    }

    require(!cluster_.attempt().fault, "the faults have stopped, yet a full update fails");
    for (const Rank& rank : cluster_.ranks) {
      const std::optional<int> number = rank.mate.engine_number;
      if (number && latest[*number] == rank.mate.engine && !broken.contains(*number)) {
        require(rank.serves() == std::ssize(cluster_.scene.requests), "rank ", rank.id(),
                " was not healed");
      }
    }
    coverage_.count("healed");
  }

  const Blueprint& blueprint_;
  Cluster& cluster_;
  Coverage& coverage_;
  test::Dice& dice_ = cluster_.scene.dice;
  std::vector<Plot> plots_;
  Time calm_from_;
  std::set<int> harmed_ranks_;
  std::set<int> harmed_numbers_;
  int mishaps_ = 0;
  bool all_survivable_ = true;
  bool coordinator_was_cut_ = false;
};

}  // namespace

/// A history is slow to write, so only a second run of a schedule that failed keeps one.
std::optional<std::string> run_schedule(std::uint64_t seed, Coverage& coverage,
                                        const Sabotage& sabotage) {
  for (const bool keeps_history : {false, true}) {
    const Blueprint blueprint = draw_blueprint(seed);
    Cluster cluster(blueprint);
    if (keeps_history) {
      cluster.scene.history.emplace();
    }
    if (sabotage) {
      sabotage(cluster);
    }
    try {
      Schedule(blueprint, cluster, coverage).run();
      require(!keeps_history, "it failed once, but not again");
      break;
    } catch (const std::exception& error) {
      if (keeps_history) {
        return text("seed ", seed, ": ", error.what(), "\n", *cluster.scene.history);
      }
    }
  }
  return std::nullopt;
}

}  // namespace weightcast::commit::simulation
