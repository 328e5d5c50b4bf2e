// Combines one rank's state machines, and encodes and decodes their messages for the channel.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "base/build_id.hpp"
#include "commit/participant.hpp"
#include "control/channel.hpp"
#include "membership/join_service.hpp"

namespace weightcast::commit {

using AnyMessage = std::variant<membership::Message, Message>;

/// Encodes a message after the 32-bit id of its sender's build. That prefix must never change.
[[nodiscard]] Bytes seal(const AnyMessage& message, BuildId build = build_id());

/// This class has no thread, clock or channel of its own, and neither have its state machines.
class RankProtocol {
 public:
  /// Rank 0 runs a join service with that configuration, and the other ranks ignore it.
  RankProtocol(Rules rules, int rank, membership::JoinService::Config join);

  void hear(const control::Envelope& envelope, Time now);
  /// The channel has failed for good.
  void break_down(const Fault& fault);
  /// Delivers the messages that this rank has sent to itself.
  void deliver_to_self(Time now);
  /// Does the same, and returns the messages for other ranks.
  [[nodiscard]] std::vector<membership::Outgoing<AnyMessage>> take_outbox(Time now);

  void send_to_root(membership::Message message);
  /// Rank 0's next message about this rank's join.
  [[nodiscard]] std::optional<membership::Message> next_join_message();
  [[nodiscard]] bool has_join_message() const { return !join_messages_.empty(); }
  /// Whether the join has failed for this rank alone.
  [[nodiscard]] bool was_left_out() const { return was_left_out_; }
  /// Tells the members, and on rank 0 also the ranks that wait to become members.
  void leave(bool on_purpose);

  [[nodiscard]] Participant& participant() { return participant_; }
  /// Only the coordinator's rank may call it, once the job has formed.
  [[nodiscard]] Coordinator& coordinator() { return *participant_.coordinator(); }
  /// Null on every rank but rank 0.
  [[nodiscard]] membership::JoinService* join_service() {
    return join_service_ ? &*join_service_ : nullptr;
  }

 private:
  void deliver(int from, const membership::Message& message, Time now);
  void deliver(int from, const Message& message, Time now);
  void refuse(int from, const Fault& fault, Time now);

  Participant participant_;
  std::optional<membership::JoinService> join_service_;
  std::deque<membership::Message> join_messages_;
  std::vector<membership::Outgoing<AnyMessage>> outbox_;
  std::vector<membership::Outgoing<AnyMessage>> for_others_;
  bool is_accepted_ = false;
  bool was_left_out_ = false;
};

}  // namespace weightcast::commit
