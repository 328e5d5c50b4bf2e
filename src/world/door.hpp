// How ranks come into a World that is already at work.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <vector>

#include "base/bytes.hpp"
#include "base/interrupt_check.hpp"
#include "control/channel.hpp"
#include "weightcast/error.hpp"
#include "weightcast/options.hpp"

namespace weightcast::world {

/// This process alone was refused, and the job goes on without it.
class TurnedAway : public PlanError {
 public:
  using PlanError::PlanError;
};

/// Briefings and introductions are opaque here. Waits throw LostRankError when time runs out,
/// TransportError if the store fails, and whatever their lookout throws.
class Door {
 public:
  struct Newcomer {
    int rank;
    Bytes introduction;
  };
  struct Briefing {
    Bytes bytes;
    std::unique_ptr<control::Channel> channel;  ///< reaches rank 0
  };

  virtual ~Door() = default;

  // On rank 0. None of these waits.

  /// Until `close`, late ranks get these bytes and the channel that was opened last.
  virtual void open(Bytes briefing) = 0;
  virtual void close() = 0;
  /// The engines all of whose ranks have been introduced since the last call, each sorted by rank.
  [[nodiscard]] virtual std::vector<std::vector<Newcomer>> take_engines() = 0;

  // On an engine's ranks.

  /// Whether the others had already met, so that this rank opens no channels with them.
  [[nodiscard]] virtual bool came_late() const = 0;
  /// Waits for the door to open.
  [[nodiscard]] virtual Briefing await_briefing(Seconds patience, InterruptCheck interrupts) = 0;
  /// Returns once rank 0 has it.
  virtual void introduce(Bytes introduction, Seconds patience, InterruptCheck interrupts) = 0;

  /// After trainer rank 0's farewell or obituary, and with no channel open. Waits with no deadline
  /// for another, and joins it as if for the first time, so the World's rank and size change.
  /// Returns false if `stop` is requested first, though a token that is stopped from the start
  /// still gets one look. Once it has returned true or been refused, it waits for a later trainer.
  [[nodiscard]] virtual bool rejoin(const std::stop_token& stop,
                                    const std::function<void()>& on_wait) = 0;
};

}  // namespace weightcast::world
