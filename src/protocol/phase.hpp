// The steps of an update, and their order.
//
//   in place:  prepare, [invite], hold, pause, transfer | resume
//   staged:    prepare, [invite], transfer, hold, pause | resume
//
// The answers before the bar are the vote, and the order to resume is the commit. A check is
// `prepare` and `compare`. An errand is a `prepare` among the trainer's ranks alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "weightcast/options.hpp"

namespace weightcast::protocol {

enum class Phase : std::uint8_t {
  prepare,   ///< plan, and wait for the source; engines are still generating
  invite,    ///< only if some rank has no connection: say how to be reached
  hold,      ///< admit no new step, and count the steps so far
  pause,     ///< run on to the engine's highest count, and drain
  transfer,  ///< restore, copy and post-process
  resume,    ///< in staged mode, after the local copy
  compare,   ///< the coordinator's rank compares digests
};

constexpr Phase last_enumerator(Phase /*unused*/) { return Phase::compare; }

[[nodiscard]] constexpr std::array<Phase, 6> course_of(Mode mode) {
  using enum Phase;
  return mode == Mode::staged ? std::array{prepare, invite, transfer, hold, pause, resume}
                              : std::array{prepare, invite, hold, pause, transfer, resume};
}

/// The last phase of an update or a check is followed by itself.
[[nodiscard]] constexpr Phase after(Phase phase, Mode mode) {
  const auto course = course_of(mode);
  const auto* found = std::ranges::find(course, phase);
  return course.end() - found > 1 ? *(found + 1) : phase;
}

/// Whether an update that has come to `reached` has begun `phase`.
[[nodiscard]] constexpr bool has_begun(Phase reached, Phase phase, Mode mode) {
  const auto course = course_of(mode);
  return reached != Phase::compare &&
         std::ranges::find(course, reached) >= std::ranges::find(course, phase);
}

/// The phase that overwrites the weights which engines read.
[[nodiscard]] constexpr Phase overwriting(Mode mode) {
  return mode == Mode::staged ? Phase::resume : Phase::transfer;
}

/// Completes "while ...".
[[nodiscard]] constexpr std::string_view doing(Phase phase) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"preparing", "reconnecting", "holding the gate", "pausing",
                                       "transferring", "resuming", "comparing digests"});
  return kWords.at(static_cast<std::size_t>(phase));
}

}  // namespace weightcast::protocol
