// Messages between the processes that share a c10d store.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/backoff.hpp"
#include "base/bytes.hpp"
#include "control/exit_hook.hpp"
#include "control/mailboxes.hpp"

namespace weightcast::control {

struct Mail {
  MemberId from;
  Bytes bytes;
};

/// Each name has one notice, which shows where to find the leader.
struct Notice {
  std::optional<MemberId> owner;
  Clock::time_point seen = Clock::time_point::min();  ///< or a little later
};

/// How often those who are already in a World look at the notice.
inline constexpr std::chrono::milliseconds kNoticeInterval{250};

/// One member's end of the post. A frozen store defeats every timeout of its clients, so threads of
/// the office's own make all calls to it, and no call here waits. Any thread may call.
///
/// One member leads the others, and may be the store's host. So when it closes it tells them, and
/// lingers until each has had all its mail and stopped using the store.
class PostOffice {
 public:
  /// Its keys start with `name`.
  PostOffice(Clients clients, std::string name);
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
  /// From now on the leader's departure is no error. It has also left once another's notice is up,
  /// for which `receive` looks now and then.
  void outlive_leader();

  void lead(MemberId follower);
  /// It is told of the closing, but not waited for, unless it is led again.
  void write_off(MemberId follower);
  /// Says goodbye to it now, and forgets it.
  void dismiss(MemberId follower);
  void forget(MemberId follower);
  /// Ends a leader whose followers have gone over to another. `receive` then throws `why`.
  void abandon(const std::string& why);
  /// Whether this member, or its leader, has been replaced.
  [[nodiscard]] bool is_abandoned() const;

  /// A member that has left has had all its mail delivered here.
  [[nodiscard]] bool has_left(MemberId member) const;
  [[nodiscard]] std::vector<MemberId> departed() const;

  /// Replaces any other.
  void put_up_notice();
  /// If it is still this member's. Once that is flushed, all earlier mail is in the store.
  void take_down_notice();
  /// The same, but it leaves the key, and so cannot hit a notice that is put up meanwhile.
  void blank_notice();
  /// The notice as last seen. Asks for a new look if that was before `since`.
  [[nodiscard]] Notice read_notice(Clock::time_point since = Clock::now());
  /// Deletes every key in that folder under the name, before any later mail goes out.
  void sweep(std::string folder);

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
  std::optional<ExitHook> closing_;
};

}  // namespace weightcast::control
