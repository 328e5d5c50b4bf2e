#include "commit/simulation/schedule.hpp"

#include <algorithm>

#include "commit/simulation/blame.hpp"
#include "commit/simulation/healing.hpp"

namespace weightcast::commit::simulation {
namespace {

JobShape draw_shape(std::uint64_t seed) {
  test::Dice dice(~seed);
  JobShape shape{.trainers = dice.between(1, 3),
                 .engines = {},
                 .colocated = dice.one_in(6),
                 .mode = dice.one_in(2) ? Mode::staged : Mode::in_place,
                 .seed = seed};
  for (int left = dice.between(shape.colocated ? 0 : 1, 4); left > 0; --left) {
    shape.engines.push_back(dice.one_in(2) ? 1 : dice.between(2, 3));
  }
  const int engines = std::ssize(shape.engines) + (shape.colocated ? 1 : 0);
  if (!dice.one_in(3)) {
    shape.min_engines = dice.one_in(2) ? 1 : dice.between(1, engines);
  }
  shape.streams = !dice.one_in(4);
  shape.is_polled = dice.one_in(2);
  if (dice.one_in(2)) {
    shape.servers =
        dice.one_in(2) ? std::ssize(shape.engines) : dice.between(0, std::ssize(shape.engines));
  }
  shape.is_elastic = dice.one_in(2);
  return shape;
}

Role role_of(const Rank& rank) {
  if (rank.is_trainer()) {
    return rank.id() == 0 ? Role::coordinator : Role::trainer;
  }
  if (rank.is_worker()) {
    return Role::worker;
  }
  return rank.is_provisional() ? Role::provisional : Role::engine;
}

class Schedule {
 public:
  /// The arguments must outlive it.
  Schedule(const JobShape& shape, Cluster& cluster, Coverage& coverage,
           const std::optional<Coverage::Cell>& aim)
      : shape_(shape), cluster_(cluster), coverage_(coverage), aim_(aim) {}

  void run() {
    cluster_.env.connections_break = dice_.one_in(2);
    cluster_.env.note(0, "leads ", shape_.trainers, " trainer ranks of ", cluster_.ranks.size(),
                      shape_.mode == Mode::staged ? ", staged" : ", in place", ", with ",
                      shape_.servers, " servers and min_engines ", shape_.min_engines.value_or(0),
                      shape_.is_elastic ? ", elastic" : "", shape_.colocated ? ", colocated" : "");
    form_job();
    for (int left = dice_.between(1, 4); left > 0 && !cluster_[0].is_gone(); --left) {
      run_attempt();
    }
    cluster_.run_until([&] { return cluster_.env.now >= calm_from_; });
    cluster_.settle();
    heal(cluster_, has_deviated_, coverage_);
    for (const Rank& rank : cluster_.ranks) {
      for (const Outcome& outcome : rank.outcomes) {
        coverage_.count(outcome);
      }
    }
  }

 private:
  /// It comes some ticks after the coordinator orders that phase, or else as the victim begins
  /// it.
  struct PlannedFault {
    Injection injection;
    int victim;
    Phase phase;
    std::optional<int> ticks;
  };

  /// Now and then a rank fails while the initial ranks join and set up.
  void form_job() {
    if (!dice_.one_in(5)) {
      cluster_.run_until([&] { return std::ranges::all_of(cluster_.ranks, &Rank::is_idle); });
      require(std::ranges::none_of(cluster_.ranks, &Rank::is_gone), "a sound job fails to form");
      return;
    }
    cluster_.run_for(dice_.between(0, 16) * kTick);
    Rank& victim = pick_rank();
    const auto injection =
        static_cast<Injection>(dice_.between(0, static_cast<int>(Injection::breakdown)));
    coverage_.count("failed while joining", victim.is_joining());
    coverage_.count("failed in the set-up", !victim.is_joining() && !victim.is_idle());
    inject(injection, victim);
    blame_.are_all_survivable = false;
    const bool is_replaced = shape_.is_elastic && role_of(victim) == Role::engine &&
                             injection <= Injection::reported_crash;
    if (is_replaced) {
      launch(victim.seat.engine.value());
    }
    cluster_.settle();
    for (const Rank& rank : cluster_.ranks) {
      require(!is_replaced || !rank.is_trainer() || !rank.is_gone(),
              "an elastic job fails to form, though the engine that died was started again");
      if (rank.join_error) {
        blame_.add(rank, /*survivable=*/false);
      }
    }
    coverage_.count("formed with a replacement", is_replaced);
  }

  void run_attempt() {
    const bool has_newcomer = dice_.one_in(3);
    if (has_newcomer) {
      add_late_engine();
    }
    if (dice_.one_in(2)) {
      pick_rank().release();
    }
    if (dice_.one_in(20)) {
      Rank& late = cluster_[dice_.between(0, shape_.trainers - 1)];
      late.train(draw_end());
      blame_.add(late, /*survivable=*/false);
    }
    if (shape_.servers > 0 && dice_.one_in(3)) {
      break_a_server();
    }
    const Request request = draw_request(has_newcomer);
    const std::optional<Deviation> deviation = draw_deviation();
    const std::size_t outcomes = cluster_[0].outcomes.size();
    cluster_.request(request, deviation);
    for (int left = dice_.pick<int>({0, 1, 1, 1, 2, 2, 3}); left > 0; --left) {
      planned_.push_back(draw_fault(request));
    }
    for (Rank& rank : cluster_.ranks) {
      rank.on_order = [this, &rank](const Order& order, Answer&) {
        // Most ranks get no order in these phases, so the coordinator's order sets a fault off.
        const Phase phase = order.phase();
        const bool is_for_all =
            rank.id() == 0 &&
            (phase == Phase::read || phase == Phase::pause_servers || phase >= Phase::compare);
        inject_due(phase, [&](const PlannedFault& it) {
          return is_for_all && it.injection < Injection::stuck
                     ? it.ticks.value_or(0) <= 1
                     : !it.ticks && it.victim == rank.id();
        });
      };
    }

    cluster_.run_until([&] {
      if (const auto position = cluster_.referee.position()) {
        const auto ticks = (cluster_.env.now - position->since) / kTick;
        inject_due(position->phase, [&](const PlannedFault& it) { return it.ticks == ticks; });
      }
      return cluster_[0].is_idle() || cluster_[0].is_gone();
    });
    planned_.clear();
    if (!cluster_[0].is_gone() && cluster_[0].outcomes.size() > outcomes) {
      blame_.judge(cluster_, request, cluster_[0].outcomes.back(), coverage_);
    }
    if (deviation && dice_.one_in(2)) {
      cluster_.settle();  // the trainer's ranks meet at a barrier of their own
    }
    if (dice_.one_in(8)) {
      inject(static_cast<Injection>(dice_.between(0, static_cast<int>(Injection::leave))),
             pick_rank());
    }
  }

  /// The next update may come at any point of its join, and one of its ranks may die on the way.
  void add_late_engine() {
    const int first = launch(dice_.between(0, 4));
    cluster_.run_for(dice_.between(0, 3) * kTick);
    if (Rank& victim = cluster_[dice_.between(first, cluster_.env.ranks - 1)];
        dice_.one_in(6) && victim.is_joining()) {
      coverage_.count("died while joining late");
      cluster_.env.note(victim.id(), "dies while it joins");
      victim.crash(/*is_reported=*/dice_.one_in(2));
      blame_.ranks.insert(victim.id());
    }
    if (!dice_.one_in(4)) {
      cluster_.run_for(6 * kTick);
    }
  }

  /// An engine with that number is replaced.
  int launch(int number) {
    blame_.engine_numbers.insert(number);
    return launch_engine(cluster_, number);
  }

  void break_a_server() {
    using enum Server::Step;
    Server& server = cluster_.servers.all.at(dice_.between(0, shape_.servers - 1));
    server.fails_at = dice_.pick<Server::Step>({inspect, pause, receive, finish, resume});
    server.hangs = dice_.one_in(3);
    for (int worker = 0; worker < server.size; ++worker) {
      blame_.add(cluster_[server.first + worker], /*survivable=*/shape_.min_engines.has_value());
    }
  }

  Request draw_request(bool has_newcomer) {
    if (dice_.one_in(has_newcomer ? 3 : 12)) {
      return {.is_catch_up = true};
    }
    const int lot = dice_.between(0, shape_.servers > 0 ? 13 : 11);
    if (lot < 3) {
      return {.kind = lot == 0 ? CallKind::together : CallKind::check};
    }
    if (lot > 11) {
      return lot == 12 ? Request{.resumes_servers = false}
                       : Request{.kind = CallKind::resume_servers};
    }
    return lot < 5 ? Request{.subset = dice_.pick<std::vector<std::string>>({{"0"}, {"0", "2"}})}
                   : Request{};
  }

  std::optional<Deviation> draw_deviation() {
    if (shape_.trainers == 1 || !dice_.one_in(10)) {
      return std::nullopt;
    }
    const Deviation deviation{dice_.between(0, shape_.trainers - 1),
                              static_cast<Deviation::Kind>(dice_.between(0, 2))};
    for (int rank = 0; rank < shape_.trainers; ++rank) {
      blame_.add(cluster_[rank], /*survivable=*/false);  // each side finds that the other is absent
    }
    has_deviated_ = true;
    return deviation;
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

  /// The commit comes up twice as often as the other phases, since few updates reach it.
  Phase draw_phase() {
    std::vector<Phase> phases = phases_of(shape_.mode, shape_.servers > 0);
    phases.push_back(Phase::resume);
    if (shape_.servers > 0) {
      phases.push_back(Phase::recover_servers);
    }
    return dice_.pick(phases);
  }

  PlannedFault draw_fault(const Request& request) {
    PlannedFault planned{.injection = static_cast<Injection>(dice_.between(0, kInjections - 1)),
                         .victim = pick_rank().id(),
                         .phase = draw_phase(),
                         .ticks = std::nullopt};
    if (planned.injection == Injection::damage) {
      planned.phase = Phase::transfer;
    } else if (planned.injection == Injection::broken_connection) {
      planned.phase = dice_.pick<Phase>({Phase::connect, Phase::handshake, Phase::transfer});
    } else if (request.kind != CallKind::update) {
      planned.phase =
          request.is_among_trainers() || dice_.one_in(4) ? Phase::prepare : Phase::compare;
    }
    if (aim_) {
      Role role{};
      std::tie(std::ignore, planned.phase, planned.injection, role) = *aim_;
      for (const Rank& rank : cluster_.ranks) {
        planned.victim = role_of(rank) == role ? rank.id() : planned.victim;
      }
    }
    if (planned.injection < Injection::stuck && !dice_.one_in(3)) {
      planned.ticks = dice_.between(0, planned.phase == Phase::transfer ? 8 : 3);
    }
    return planned;
  }

  /// Often near a deadline, where the races are.
  Time draw_end() {
    const int timeout = kTimeout / kTick;
    const int ticks = dice_.pick<int>({dice_.between(1, timeout), timeout + dice_.between(-6, 6),
                                       dice_.between(timeout, 3 * timeout)});
    const Time end = cluster_.env.now + (ticks * kTick);
    calm_from_ = std::max(calm_from_, end);
    return end;
  }

  void inject_due(Phase phase, const std::function<bool(const PlannedFault&)>& is_due) {
    std::erase_if(planned_, [&](const PlannedFault& planned) {
      Rank& victim = cluster_[planned.victim];
      if (planned.phase != phase || !is_due(planned) || !victim.is_running() || victim.is_gone()) {
        return false;
      }
      coverage_.injections.emplace(shape_.mode, phase, planned.injection, role_of(victim));
      inject(planned.injection, victim);
      return true;
    });
  }

  void inject(Injection injection, Rank& victim) {
    cluster_.env.note(victim.id(), "suffers: ", name_of(injection));
    blame_.add(victim, is_survivable(injection, role_of(victim)));
    blame_.was_coordinator_cut |= injection == Injection::cut && victim.id() == 0;
    switch (injection) {
      case Injection::crash:
      case Injection::reported_crash:
        victim.crash(injection == Injection::reported_crash);
        break;
      case Injection::freeze:
        victim.freeze(draw_end());
        break;
      case Injection::final_freeze:
        victim.freeze(kNever);
        break;
      case Injection::cut:
        cluster_.env.network.isolate(victim.id(), draw_end());
        break;
      case Injection::delay:
        delay(victim.id() == 0 ? pick_rank() : victim);
        break;
      case Injection::abort:
        victim.abort();
        break;
      case Injection::breakdown:
        victim.break_down();
        break;
      case Injection::leave:
        victim.leave(dice_.one_in(2));
        break;
      case Injection::stuck:
        victim.stick(draw_end());
        break;
      case Injection::failure:
        victim.fail();
        break;
      case Injection::damage:
        victim.damage_buckets();
        break;
      case Injection::broken_connection:
        victim.break_connection();
        break;
    }
  }

  /// Whether an attempt must succeed in spite of it, if enough engines are left. A delay and a
  /// leave may take effect only when a provisional engine has been confirmed.
  [[nodiscard]] bool is_survivable(Injection injection, Role role) const {
    const bool loses_it = injection <= Injection::cut || injection == Injection::leave ||
                          injection == Injection::stuck;
    return (role == Role::provisional && injection != Injection::delay &&
            injection != Injection::leave) ||
           (role >= Role::engine && loses_it && shape_.min_engines);
  }

  void delay(const Rank& far_end) {
    const int other = far_end.id();
    const bool is_outward = dice_.one_in(2);
    blame_.add(far_end, /*survivable=*/true);
    if (other != 0) {
      cluster_.env.network.delay(is_outward ? 0 : other, is_outward ? other : 0, draw_end());
    }
  }

  const JobShape& shape_;
  Cluster& cluster_;
  Coverage& coverage_;
  const std::optional<Coverage::Cell>& aim_;
  test::Dice& dice_ = cluster_.env.dice;
  std::vector<PlannedFault> planned_;
  Time calm_from_;
  bool has_deviated_ = false;
  Blame blame_;
};

}  // namespace

/// A history is slow to write, so only a second run of a schedule that failed keeps one.
std::optional<std::string> run_schedule(std::uint64_t seed, Coverage& coverage,
                                        const Sabotage& sabotage,
                                        const std::optional<Coverage::Cell>& aim) {
  for (const bool keeps_history : {false, true}) {
    const JobShape shape = draw_shape(seed);
    Cluster cluster(shape, /*sets_up=*/false);
    if (keeps_history) {
      cluster.env.history.emplace();
    }
    if (sabotage) {
      sabotage(cluster);
    }
    try {
      Schedule(shape, cluster, coverage, aim).run();
      require(!keeps_history, "it failed once, but not again");
      break;
    } catch (const std::exception& error) {
      if (keeps_history) {
        return text("seed ", seed, ": ", error.what(), "\n", *cluster.env.history);
      }
    }
  }
  return std::nullopt;
}

}  // namespace weightcast::commit::simulation
