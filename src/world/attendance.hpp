#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/address_book.hpp"
#include "world/door.hpp"
#include "world/doorman.hpp"
#include "world/lobby.hpp"

namespace weightcast::world {

/// One rank's part in a World over a store, under one trainer after another. It has a new office
/// for each, so that nothing from an earlier one can reach it.
///
/// Any thread may ask for the rank and the size. No other call may overlap `rejoin`.
class Attendance final : public Door {
 public:
  /// Joins, and throws as `join` does. The applicant's id is chosen here.
  Attendance(control::Clients clients, std::string name, Joining joining);

  [[nodiscard]] int rank() const { return rank_; }
  /// The founders' number, or for a late rank one more than itself.
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Applicant& self() const { return self_; }
  [[nodiscard]] bool is_elastic() const { return is_elastic_; }
  /// Those of the ranks that this one knows. Rank 0 knows them all.
  [[nodiscard]] Roster known_among(const std::vector<int>& ranks) const;
  [[nodiscard]] std::unique_ptr<control::Channel> open_channel();

  void open(Bytes briefing) override;
  void close() override;
  [[nodiscard]] std::vector<std::vector<Newcomer>> take_engines() override;

  [[nodiscard]] bool came_late() const override { return came_late_; }
  [[nodiscard]] Briefing await_briefing(Seconds patience, InterruptCheck interrupts) override;
  void introduce(Bytes introduction, Seconds patience, InterruptCheck interrupts) override;
  [[nodiscard]] bool rejoin(const std::stop_token& stop,
                            const std::function<void()>& on_wait) override;

 private:
  void take_seat(Welcome welcome);
  [[nodiscard]] Doorman& doorman() const;

  /// The next message from the leader. Throws if it is a refusal.
  [[nodiscard]] std::optional<LobbyMessage> hear_leader();
  template <typename Answer>
  Answer ask(const LobbyMessage& question, Seconds patience, InterruptCheck& interrupts);

  /// Takes the next step towards another trainer, and returns whether this rank is seated.
  [[nodiscard]] bool approach(const control::Notice& notice);

  control::Clients clients_;
  std::string name_;
  Applicant self_;  ///< without an id
  bool is_elastic_ = false;

  std::shared_ptr<control::PostOffice> office_;
  control::MemberId leader_ = 0;  ///< the last that this rank joined or applied to
  bool is_following_ = true;      ///< whether this office has had dealings with it
  bool had_goodbye_ = false;
  Clock::time_point applied_at_;

  std::atomic<int> rank_ = 0;
  std::atomic<int> size_ = 0;
  Roster roster_;
  std::shared_ptr<control::AddressBook> book_;  ///< null between trainers
  bool came_late_ = false;
  std::uint32_t last_channel_ = kLobbyChannel;
  std::unique_ptr<Doorman> doorman_;
};

}  // namespace weightcast::world
