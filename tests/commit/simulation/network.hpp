// A control channel whose only guarantee is that messages on each link arrive in order.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <optional>

#include "commit/messages.hpp"
#include "plan/dice.hpp"

namespace weightcast::commit::simulation {

inline constexpr Time::duration kTick = std::chrono::milliseconds(200);
inline constexpr Time::duration kTimeout = std::chrono::seconds(8);
inline constexpr Time kNever = Time::max();

struct Packet {
  int from;
  Bytes bytes;  ///< empty for a notice that the sender is down
  Time due;
};

class Network {
 public:
  /// Both must outlive it.
  Network(const Time& now, test::Dice& dice) : now_(now), dice_(dice) {}

  void send(int from, int to, Bytes bytes);
  /// From any sender whose next message is due.
  [[nodiscard]] std::optional<Packet> receive(int to);

  /// Holds up one direction of one link.
  void delay(int from, int to, Time until);
  /// Holds up all that a rank sends to others or gets from them.
  void isolate(int rank, Time until);
  [[nodiscard]] bool is_isolated(int rank) const;
  /// The rank stops halfway through its messages: some leave only at `until`, or never.
  void interrupt(int rank, Time until);

 private:
  struct Link {
    std::deque<Packet> packets;
    Time held_until;
  };

  const Time& now_;
  test::Dice& dice_;
  std::map<int, std::map<int, Link>> links_;  // by receiver, then sender
  std::map<int, Time> isolated_until_;
};

}  // namespace weightcast::commit::simulation
