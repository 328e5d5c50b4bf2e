#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "control/address_book.hpp"
#include "control/exit_hook.hpp"
#include "world/door.hpp"
#include "world/lobby_mail.hpp"
#include "world/waiting_room.hpp"

namespace weightcast::world {

/// Answers late ranks for trainer rank 0 of an elastic World, on a thread of its own. If another
/// trainer puts up its notice, it answers no more and ends the office. Any thread may call.
class Doorman {
 public:
  /// `room` has those who came in time, but were not needed to found the World.
  Doorman(std::shared_ptr<control::PostOffice> office, std::shared_ptr<control::AddressBook> book,
          const Roster& founders, WaitingRoom room);

  // As in Door.
  void open(Brief brief);
  void close();
  [[nodiscard]] std::vector<std::vector<Door::Newcomer>> take_engines();

  /// For a rank that was taken, until it is written off.
  [[nodiscard]] std::optional<Applicant> applicant_at(int rank) const;

 private:
  void work(const std::stop_token& stop);

  // The mutex is held for these.
  void hear(const Letter& letter);
  void consider(control::MemberId from, const Application& application);
  void welcome(Guest& guest);
  void evict(control::MemberId member, std::string reason);
  void brief_those_who_ask();
  void see_off(control::MemberId member);

  std::shared_ptr<control::PostOffice> office_;
  std::shared_ptr<control::AddressBook> book_;
  Applicant self_;

  mutable std::mutex mutex_;
  WaitingRoom room_;
  int next_rank_;
  std::optional<Brief> brief_;
  std::map<int, Applicant> taken_;

  std::optional<control::ExitHook> closing_;  ///< last, since it stops the thread
};

}  // namespace weightcast::world
