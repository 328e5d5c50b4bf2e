// How the post is laid out in a store. Every call may block for ever, and throws what c10d throws.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/codec.hpp"
#include "control/clients.hpp"

namespace weightcast::control {

/// Names one member of one World. It is random, and says nothing of a rank.
using MemberId = std::uint64_t;

/// Ranks of different releases exchange these to find that out, so it must never change.
struct Frame {
  enum class Kind : std::uint8_t { part, last_part, goodbye };

  MemberId from = 0;
  Kind kind = Kind::last_part;
  std::uint32_t channel = 0;
  Bytes bytes = {};
};

constexpr Frame::Kind last_enumerator(Frame::Kind /*unused*/) { return Frame::Kind::goodbye; }
auto fields(Is<Frame> auto& it) { return std::tie(it.from, it.kind, it.channel, it.bytes); }

/// One client of the store, for one thread.
///
/// A mailbox is a queue, and a key beside it that senders set as a bell. Waiting on the queue
/// itself would be simpler, but a TCPStore never forgets such a wait and grows slower with each,
/// and a HashStore wakes one waiter for each push, whichever queue it waits for.
class Mailboxes {
 public:
  /// Throws UsageError if the store has no queues.
  Mailboxes(Clients clients, std::string name, MemberId own);
  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;
  ~Mailboxes();

  /// In as many frames as it takes.
  void send(MemberId to, std::uint32_t channel, std::span<const std::byte> bytes);
  /// The last use of that mailbox by this member. Its owner collects the goodbye only once the bell
  /// has been rung for it, so no ring can come after the owner has cleared the mailbox.
  void say_goodbye(MemberId to);
  /// Puts a goodbye from that member in this one's mailbox, behind all that it has sent so far.
  void presume_gone(MemberId member);

  /// Waits for this member's bell, and empties its mailbox, which may hold nothing.
  [[nodiscard]] std::vector<Frame> collect();
  void ring(MemberId member);
  /// Takes a member's mail and its bell out of the store.
  void clear(MemberId member);
  /// Deletes every key in that folder under the name.
  void sweep(const std::string& folder);

  void put_up_notice();
  void take_down_notice();
  void blank_notice();
  [[nodiscard]] std::optional<MemberId> read_notice();

 private:
  [[nodiscard]] std::string key(std::string_view kind, MemberId member) const;
  void push(MemberId to, const Frame& frame);
  void push_goodbye(MemberId from, MemberId to);
  std::vector<Frame> take_frames();
  std::vector<std::vector<std::uint8_t>> empty_out(MemberId member);

  Clients clients_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::string name_;
  MemberId own_;
};

}  // namespace weightcast::control
