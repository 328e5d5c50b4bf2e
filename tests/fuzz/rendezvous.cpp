// The messages of the rendezvous, and the seating of whoever applies in them. The code that passes
// them on needs sockets, and is not here.
#include "fuzz/fuzzer.hpp"
#include "membership/rendezvous/messages.hpp"
#include "membership/seating.hpp"

namespace weightcast::fuzz {
namespace {

using membership::ApplicantId;
using membership::Applicants;
using membership::Member;
using membership::Seat;

struct Arrivals {
  std::vector<Seat> seats;
  std::vector<membership::RendezvousMessage> messages = {};  ///< an application adds its seat
  std::uint8_t engines = 1;
  bool is_elastic = false;
};
auto fields(Is<Arrivals> auto& it) {
  return std::tie(it.seats, it.messages, it.engines, it.is_elastic);
}

/// A seating that lacks nobody has each seat once, in order.
void check_seating(const Applicants& applicants, bool is_elastic) {
  const membership::Seating seating = arrange(applicants, is_elastic);
  if (seating.conflict || !seating.absent.empty()) {
    return;
  }
  int next = 0;
  for (const ApplicantId id : seating.order) {
    const Seat& seat = applicants.at(id).seat;
    require(seat.rank == next);
    next = (next + 1) % seat.size;
  }
  require(next == 0 && seating.order.front() == 0);
}

/// Once the displaced have gone, an engine that counts as complete has each seat once.
void check_engines(const Applicants& applicants) {
  for (const std::vector<ApplicantId>& engine : complete_engines(applicants)) {
    std::vector<bool> taken(engine.size());
    for (const ApplicantId id : engine) {
      const Seat& seat = applicants.at(id).seat;
      require(seat.size == std::ssize(engine));
      taken.at(seat.rank) = true;
    }
    require(std::ranges::count(taken, false) == 0);
  }
}

bool run(const Arrivals& arrivals) {
  std::vector<Seat> seats = arrivals.seats;
  try {
    for (const membership::RendezvousMessage& message : arrivals.messages) {
      if (const auto* application = std::get_if<membership::Application>(&message)) {
        seats.push_back(decode<Member>(application->member).seat);
      }
    }
  } catch (const Failure&) {
    return false;
  }
  Applicants applicants{{0, {.host = "a", .seat = {.engine = {}, .engines = arrivals.engines}}}};
  for (ApplicantId id = 0; const Seat& seat : seats) {
    // Naming all who are absent from a large size would be slow, and show nothing new.
    if (seat.flaw() || seat.size > 100) {
      return false;
    }
    applicants[++id] = {.host = "b", .seat = seat};
    if (arrivals.is_elastic) {
      for (const auto& [displaced, reason] : find_displaced(applicants, id)) {
        require(displaced != 0 && applicants.erase(displaced) == 1);
      }
      check_engines(applicants);
    }
  }
  check_seating(applicants, arrivals.is_elastic);
  return true;
}

}  // namespace

Target make_target() {
  const Arrivals fixed{{{3, 0, 2}},
                       {membership::Application{.member = encode(Member{"b", {3, 1, 2}})},
                        membership::Seated{}, membership::Redirect{"x"}}};
  const Arrivals elastic{.seats = {{3, 0, 2}, {3, 1, 2}, {3, 1, 2}, {4}}, .is_elastic = true};
  return target_of<Arrivals, run>({fixed, elastic});
}

}  // namespace weightcast::fuzz
