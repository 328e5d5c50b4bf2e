// Messages between the processes that share a c10d store.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/bytes.hpp"
#include "control/exit_hook.hpp"
#include "control/mailboxes.hpp"

namespace weightcast::control {

struct Mail {
  MemberId from;
  Bytes bytes;
};

/// One member's end of the post. A frozen store defeats every timeout of its clients, so threads of
/// the office's own make all calls to it, and no call here waits. Any thread may call.
///
/// One member leads the others, and may be the store's host. So when it closes it tells them, and
/// lingers until each has had all its mail and stopped using the store.
class PostOffice {
 public:
  /// Its keys start with `name`. It keeps `store` alive.
  PostOffice(std::shared_ptr<c10d::Store> store, std::string name);
  /// Sends what is left, and closes in a few seconds at most. A process's exit does the same.
  ~PostOffice();

  [[nodiscard]] MemberId id() const;

  /// Mail from one member arrives in order. Throws if the store has failed. Mail is dropped once
  /// its addressee or the leader has left.
  void send(MemberId to, std::uint32_t channel, Bytes bytes);
  /// Mail from this member to itself, which arrives whatever has become of the store.
  void keep(std::uint32_t channel, Bytes bytes);
  /// Throws once the channel is empty and no more can come.
  [[nodiscard]] std::optional<Mail> receive(std::uint32_t channel);
  /// Drops the channel's mail, now and later.
  void retire(std::uint32_t channel);
  /// Whether all that was asked of the store has left this process.
  [[nodiscard]] bool flushed() const;

  void follow(MemberId leader);
  void lead(MemberId follower);
  [[nodiscard]] bool has_left(MemberId follower) const;

  /// Each name has one notice, which shows where to find the leader. This replaces it.
  void put_up_notice();
  /// If it is still this member's. Once that is flushed, all earlier mail is in the store.
  void take_down_notice();
  /// Whose notice was last seen. Each call asks for a new look.
  [[nodiscard]] std::optional<MemberId> read_notice();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
  std::optional<ExitHook> closing_;
};

}  // namespace weightcast::control
