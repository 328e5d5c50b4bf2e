// The phases of the two-phase commit, and their order.
//
//   in place:  prepare, [read], [exchange, connect], hold, pause, [handshake], transfer | resume
//   staged:    prepare, [read], [exchange, connect], [handshake], transfer, hold, pause | resume
//
// The answers before the bar are the vote, and the order to resume is the commit. The phases in
// brackets run only when a stream or the transport needs them, and no weight is invalidated before
// they end. An update with servers has `prepare_workers` after `read`, and two more phases for
// servers at its end. `pause_servers` comes before `prepare_workers` in place, since workers then
// act only while their server is paused, and before `hold` when staged.
// If a rank answers that it needs the untrained tensors, the phases begin again with `prepare`.
//
// In place, `handshake` follows `pause`, because NCCL's kernels may not overlap an engine's own.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "weightcast/options.hpp"

namespace weightcast::commit {

enum class Phase : std::uint8_t {
  prepare,          ///< plan, and scan the source; engines are still generating
  read,             ///< read and scan the first wave of each stream
  pause_servers,    ///< like every request to a server, it is made by the coordinator's rank
  prepare_workers,  ///< ask the servers' workers to receive, which then prepare
  exchange,         ///< say how to be reached
  connect,          ///< make a new connection, which launches no kernel
  hold,             ///< admit no new step, and count the steps so far
  pause,            ///< run on to the engine's highest count, and drain
  handshake,        ///< pass a byte over each link, since transports connect a pair at first use
  transfer,         ///< restore, copy and post-process
  resume,           ///< in staged mode, after the local copy
  compare,          ///< the coordinator's rank compares digests
  finish_servers,   ///< flush their caches and set their version, once the workers have returned
  resume_servers,
  recover_servers,  ///< follows a failure
};

constexpr Phase last_enumerator(Phase /*unused*/) { return Phase::recover_servers; }

/// What a trainer rank has called, or what the library does of its own accord.
enum class CallKind : std::uint8_t {
  setup,  ///< the initial members plan and connect, in their constructors
  update,
  check,
  together,
  resume_servers,
  gather,  ///< of a Group
};

constexpr CallKind last_enumerator(CallKind /*unused*/) { return CallKind::gather; }

[[nodiscard]] constexpr std::array<Phase, 14> order_of_phases(Mode mode) {
  using enum Phase;
  std::array order{prepare, read,    pause_servers,  prepare_workers, exchange,
                   connect, hold,    pause,          handshake,       transfer,
                   resume,  compare, finish_servers, resume_servers};
  if (mode == Mode::staged) {
    const auto at = [&](Phase phase) { return std::ranges::find(order, phase); };
    std::rotate(at(hold), at(handshake), at(resume));
    std::rotate(at(pause_servers), at(prepare_workers), at(hold));
  }
  return order;
}

/// Which phases an attempt has. Until the ranks have prepared, it may have any of the optional
/// ones.
struct Course {
  CallKind kind = CallKind::update;
  Mode mode = Mode::in_place;
  bool has_servers = false;
  bool resumes_servers = true;
  bool is_moot = false;      ///< it needs engines, and there are none for it
  bool reads = true;         ///< some trainer rank streams
  bool reconnects = true;    ///< some rank has no connection, so all make a new one
  bool shakes_hands = true;  ///< some rank has a link that its connection has never used

  [[nodiscard]] constexpr bool has(Phase phase) const {
    if (is_moot) {
      return phase == Phase::prepare;
    }
    const bool is_update = kind == CallKind::update;
    switch (phase) {
      case Phase::prepare:
        return true;
      case Phase::read:
        return is_update && reads;
      case Phase::pause_servers:
        return is_update && has_servers;
      case Phase::prepare_workers:
      case Phase::finish_servers:
        return has_servers && (is_update || kind == CallKind::check);
      case Phase::exchange:
      case Phase::connect:
        return reconnects && (is_update || kind == CallKind::setup);
      case Phase::handshake:
        return is_update && shakes_hands;
      case Phase::compare:
        return kind == CallKind::check;
      case Phase::resume_servers:
        return has_servers && (is_update ? resumes_servers : kind == CallKind::resume_servers);
      default:
        return is_update;
    }
  }

  [[nodiscard]] constexpr std::optional<Phase> after(Phase phase) const {
    bool is_past = false;
    for (const Phase next : order_of_phases(mode)) {
      if (is_past && has(next)) {
        return next;
      }
      is_past |= next == phase;
    }
    return std::nullopt;
  }
};

/// Whether an update that has come to `reached` has begun `phase`.
[[nodiscard]] constexpr bool has_begun(Phase reached, Phase phase, Mode mode) {
  const auto order = order_of_phases(mode);
  return std::ranges::find(order, reached) >= std::ranges::find(order, phase);
}

/// Whether ranks learn of the call, and of the view, in this phase.
[[nodiscard]] constexpr bool prepares(Phase phase) {
  return phase == Phase::prepare || phase == Phase::prepare_workers;
}

/// Whether ranks wait for one another in the transport, so that one which fails stalls the rest.
[[nodiscard]] constexpr bool uses_transport(Phase phase) {
  return phase == Phase::connect || phase == Phase::handshake || phase == Phase::transfer;
}

/// The phase that overwrites the weights which engines read.
[[nodiscard]] constexpr Phase overwriting(Mode mode) {
  return mode == Mode::staged ? Phase::resume : Phase::transfer;
}

/// The phase in words, for messages such as "rank 3 failed while preparing".
[[nodiscard]] constexpr std::string_view doing(Phase phase) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"preparing", "reading ahead", "pausing the servers", "preparing", "reconnecting",
       "connecting", "holding the gate", "pausing", "reaching its peers", "transferring",
       "resuming", "comparing digests", "finishing on the servers", "resuming the servers",
       "recovering the servers"});
  return kWords.at(static_cast<std::size_t>(phase));
}

}  // namespace weightcast::commit
