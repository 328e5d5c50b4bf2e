// One process: the real Member, under a model of src/update's driver and courier.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "commit/participant.hpp"
#include "commit/simulation/engine.hpp"
#include "commit/simulation/referee.hpp"
#include "commit/simulation/scene.hpp"

namespace weightcast::commit::simulation {

class Rank {
 public:
  /// A rank that is not in `team` has come late. The references must outlive it.
  Rank(Scene& scene, Referee& referee, const Team& team, int id, Mate self);

  /// Both of its threads, and its engine, run for a tick.
  void step();

  void crash(bool with_obituary);
  void freeze(Time until);
  /// The caller's thread hangs in the order that it has in hand, while heartbeats go on.
  void stick(Time until) { stuck_until_ = until; }
  /// Likewise, but it makes progress.
  void toil(Time until) { toils_until_ = until; }
  /// A trainer rank makes its next request no sooner.
  void train(Time until) { trains_until_ = until; }
  /// These three befall the order that it has in hand.
  void fail();
  void damage_buckets() { task_.value().is_damaged = true; }
  void break_connection() { task_.value().is_broken = true; }
  void withdraw();
  void break_down();
  /// As soon as it is between attempts.
  void leave(bool on_purpose) { leaves_on_purpose_ = on_purpose; }
  /// Frees its connection, unless it is in an attempt.
  void release();

  [[nodiscard]] int id() const { return participant.rank(); }
  [[nodiscard]] bool is_running() const { return scene_.now >= frozen_until_; }
  /// Whether it will never take part again.
  [[nodiscard]] bool is_gone() const { return frozen_until_ == kNever || participant.orphaned(); }
  /// Whether it has nothing left to do, for now or for good.
  [[nodiscard]] bool is_at_rest() const;
  /// Whether it came late, and has yet to resume for the first time.
  [[nodiscard]] bool is_newcomer() const { return is_newcomer_; }
  [[nodiscard]] std::optional<Version> serves() const {
    return engine ? engine->serves() : std::nullopt;
  }

  const Mate mate;
  Participant participant;
  std::optional<Engine> engine;

  /// Runs when it has taken an order in hand, and before it does any of it.
  std::function<void(const Order&, Answer&)> on_order;
  std::vector<Order> orders;
  std::vector<Outcome> outcomes;  ///< the last of each attempt
  int refused = 0;                ///< messages that `unseal` turned away

 private:
  struct Task {
    Order order;
    Answer answer;
    bool is_damaged = false;
    bool is_broken = false;
    // In a phase that uses the transport:
    bool has_begun = false;
    std::size_t parameter = 0;
    bool is_posted = false;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };

  [[nodiscard]] bool is_coordinator() const { return id() == scene_.rules.coordinator; }
  [[nodiscard]] bool is_staged() const { return scene_.rules.mode == Mode::staged; }
  [[nodiscard]] bool is_in_attempt() const;

  // The courier's thread.
  void listen();
  void send_letters();

  // The caller's thread.
  void work();
  void pass_time();
  void begin(const Request& request);
  void conclude(const Outcome& outcome);
  /// Returns whether the task is done. Otherwise it waits, and may be interrupted.
  [[nodiscard]] bool carry_out(Task& task);
  void prepare(const Order& order, Answer& answer);
  void adopt(const Charter& charter);
  void make_unique_id(Answer& answer);
  [[nodiscard]] bool pause(const Order& order);
  void resume();

  // In transfer.cpp.
  /// Carries out `connect` or `handshake`.
  [[nodiscard]] bool set_up_wire(Task& task);
  [[nodiscard]] bool transfer(Task& task);
  void begin_transfer();
  /// If the connection is broken, this aborts it and makes the answer a no.
  [[nodiscard]] bool loses_wire(Task& task);
  void post(Task& task);
  void deliver(Task& task);
  [[nodiscard]] bool round_is_complete() const;
  [[nodiscard]] bool neighbour_has_aborted() const;
  void abort_wire();

  void generate();

  Scene& scene_;
  Referee& referee_;
  Team team_;
  std::vector<Bytes> records_;
  bool is_newcomer_;

  Time frozen_until_;
  Time stuck_until_;
  Time toils_until_;
  Time trains_until_;
  std::optional<bool> leaves_on_purpose_;

  std::size_t requests_made_ = 0;
  Request request_;
  Writes writes_;
  bool resumed_ = false;
  std::optional<Task> task_;
  Wire* wire_ = nullptr;
  Writes linked_;  // each parameter has a link of its own, which a handshake must have used
};

}  // namespace weightcast::commit::simulation
