// The steps of an update, and their order.
//
//   in place:  prepare, [read], [invite, connect], hold, pause, [handshake], transfer | resume
//   staged:    prepare, [read], [invite, connect], [handshake], transfer, hold, pause | resume
//
// The answers before the bar are the vote, and the order to resume is the commit. The phases in
// brackets run only when a stream or the transport needs them, and no weight is invalidated before
// they end. A check is `prepare` and `compare`. A validation is `prepare` and `[read]` among the
// trainer's ranks alone, and an errand is their `prepare`.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "weightcast/options.hpp"

namespace weightcast::commit {

enum class Phase : std::uint8_t {
  prepare,    ///< plan, and scan the source; engines are still generating
  read,       ///< read and scan the first wave of each stream
  invite,     ///< say how to be reached
  connect,    ///< make a new connection, which launches no kernel
  hold,       ///< admit no new step, and count the steps so far
  pause,      ///< run on to the engine's highest count, and drain
  handshake,  ///< pass a byte over each link, since transports connect a pair at its first use
  transfer,   ///< restore, copy and post-process
  resume,     ///< in staged mode, after the local copy
  compare,    ///< the coordinator's rank compares digests
};

constexpr Phase last_enumerator(Phase /*unused*/) { return Phase::compare; }

/// Which of the optional phases an update has. Until `prepare` is over, it may have all of them.
struct OptionalPhases {
  bool read = true;       ///< some trainer rank streams
  bool reconnect = true;  ///< some rank has no connection, so all make a new one
  bool handshake = true;  ///< some rank has a link that its connection has never used

  [[nodiscard]] constexpr bool skips(Phase phase) const {
    return (phase == Phase::read && !read) || (phase == Phase::handshake && !handshake) ||
           ((phase == Phase::invite || phase == Phase::connect) && !reconnect);
  }
};

[[nodiscard]] constexpr std::array<Phase, 9> course_of(Mode mode) {
  using enum Phase;
  return mode == Mode::staged
             ? std::array{prepare, read, invite, connect, handshake, transfer, hold, pause, resume}
             : std::array{prepare, read, invite, connect, hold, pause, handshake, transfer, resume};
}

/// The last phase of an update or a check is followed by itself.
[[nodiscard]] constexpr Phase after(Phase phase, Mode mode, OptionalPhases optional = {}) {
  bool is_past = false;
  for (const Phase next : course_of(mode)) {
    if (is_past && !optional.skips(next)) {
      return next;
    }
    is_past |= next == phase;
  }
  return phase;
}

/// Whether an update that has come to `reached` has begun `phase`.
[[nodiscard]] constexpr bool has_begun(Phase reached, Phase phase, Mode mode) {
  const auto course = course_of(mode);
  return reached != Phase::compare &&
         std::ranges::find(course, reached) >= std::ranges::find(course, phase);
}

/// Whether ranks wait for one another in the transport, so that one which fails stalls the rest.
[[nodiscard]] constexpr bool uses_transport(Phase phase) {
  return phase == Phase::connect || phase == Phase::handshake || phase == Phase::transfer;
}

/// The phase that overwrites the weights which engines read.
[[nodiscard]] constexpr Phase overwriting(Mode mode) {
  return mode == Mode::staged ? Phase::resume : Phase::transfer;
}

/// Completes "while ...".
[[nodiscard]] constexpr std::string_view doing(Phase phase) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"preparing", "reading ahead", "reconnecting", "connecting", "holding the gate", "pausing",
       "reaching its peers", "transferring", "resuming", "comparing digests"});
  return kWords.at(static_cast<std::size_t>(phase));
}

}  // namespace weightcast::commit
