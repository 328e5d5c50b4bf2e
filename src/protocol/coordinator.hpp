// Leads all ranks through the phases of an update, and keeps its deadline.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "protocol/messages.hpp"
#include "protocol/team.hpp"

namespace weightcast::protocol {

/// Has no thread, clock or channel of its own: it is told the time, and fills an outbox.
class Coordinator {
 public:
  /// Both arguments must outlive it.
  Coordinator(const Team& team, std::vector<Letter>& outbox) : team_(team), outbox_(outbox) {}

  void announce(Attempt attempt, Request request, Time now);

  void hear(int from, const Answer& answer, Time now);
  void hear(int from, const Heartbeat& heartbeat, Time now);
  void hear(int from, const Withdrawal& withdrawal, Time now);
  void hear(int from, const Farewell& farewell, Time now);

  void tick(Time now);

 private:
  struct Follower {
    std::optional<Answer> answer;  ///< to the present order
    Time last_heard;
    Heartbeat heartbeat;
  };

  [[nodiscard]] bool is_errand() const { return order_.request.kind == Request::Kind::errand; }
  [[nodiscard]] bool takes_part(int rank) const { return !is_errand() || team_.trainers[rank]; }
  /// Ends the attempt if it needs a rank that has left.
  void mind_departures(Time now);
  void give_order(Time now);
  void advance(Time now);
  void conclude(std::optional<Fault> fault, Time now);
  [[nodiscard]] std::optional<Fault> first_refusal() const;
  [[nodiscard]] std::optional<Fault> find_stall(Time now) const;
  void tell_all(const Message& message);

  const Team& team_;
  std::vector<Letter>& outbox_;

  bool running_ = false;
  Order order_;
  std::vector<Follower> followers_;
  int unanswered_ = 0;
  Time announced_;
  Time last_progress_;
  Time last_pulse_;

  std::map<Attempt, Fault> doomed_;  // attempts that a rank gave up on before they began
  std::vector<int> departed_;
};

}  // namespace weightcast::protocol
