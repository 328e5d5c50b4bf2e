// The store's frames and the lobby's messages, and the seating of whoever applies in them. The code
// that passes them on needs a store, and is not here.
#include "fuzz/fuzzer.hpp"
#include "world/lobby_mail.hpp"
#include "world/waiting_room.hpp"

namespace weightcast::fuzz {
namespace {

using world::Applicant;

struct Mail {
  std::vector<Applicant> applicants;
  std::vector<world::LobbyMessage> messages;  ///< only decoded
  std::uint8_t engines = 1;
};
auto fields(Is<Mail> auto& it) { return std::tie(it.applicants, it.messages, it.engines); }

/// A seating that lacks nobody has each seat once, in order.
void check_seating(const std::vector<Applicant>& applicants) {
  const world::Seating seating = world::arrange(applicants);
  if (seating.conflict || !seating.absent.empty()) {
    return;
  }
  int next = 0;
  for (const Applicant& applicant : seating.roster) {
    require(applicant.seat.rank == next);
    next = (next + 1) % applicant.seat.size;
  }
  require(next == 0 && seating.roster.front().seat.leads());
  std::ignore = world::obstacle_to_connecting(seating.roster);
}

bool run(const Mail& mail) {
  std::vector<Applicant> all{
      {.id = 1, .seat = {.engine = {}, .engines = mail.engines}, .host = "a"}};
  world::WaitingRoom room;
  for (Applicant applicant : mail.applicants) {
    // Naming all who are absent from a large size would be slow, and show nothing new.
    if (applicant.seat.flaw() || applicant.seat.size > 100) {
      return false;
    }
    applicant.id = all.size() + 1;
    all.push_back(applicant);
    if (applicant.seat.engine) {
      std::ignore = room.enter(applicant);
    }
  }
  check_seating(all);

  std::vector<Applicant> picked = room.pick(mail.engines);
  picked.push_back(all.front());
  check_seating(picked);
  for (world::Guest& guest : room.guests()) {
    guest.introduction.emplace();
  }
  for (const std::vector<world::Guest>& engine : room.take_introduced()) {
    std::vector<bool> seats(engine.size());
    for (const world::Guest& guest : engine) {
      require(guest.applicant.seat.size == std::ssize(engine));
      seats.at(guest.applicant.seat.rank) = true;
    }
    require(std::ranges::count(seats, false) == 0);
  }
  return true;
}

}  // namespace

Target make_target() {
  const std::vector<Applicant> engine{{2, {3, 0, 2}, "a"}, {3, {3, 1, 2}, "b"}};
  return target_of<Mail, run>({{engine, {world::Welcome{engine}, world::Application{}}}});
}

}  // namespace weightcast::fuzz
