// The ranks of engines that have applied to an elastic World, and are not yet part of it. Nothing
// here waits or talks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.hpp"
#include "world/seating.hpp"

namespace weightcast::world {

struct Guest {
  Applicant applicant;
  int rank = -1;
  bool wants_briefing = false;
  std::optional<std::uint32_t> channel = std::nullopt;  ///< that its briefing named
  std::optional<Bytes> introduction = std::nullopt;
};

class WaitingRoom {
 public:
  struct Eviction {
    std::uint64_t id;
    std::string reason;
  };

  /// Nobody can tell a dead guest from a slow one, so the newer process has the seat. If sizes
  /// disagree it displaces a whole engine, and is evicted with the others from an incomplete one.
  [[nodiscard]] std::vector<Eviction> enter(const Applicant& applicant);
  void leave(std::uint64_t id);

  /// Null if it is not here. Good until the room changes.
  [[nodiscard]] Guest* find(std::uint64_t id);
  /// In the order in which they came.
  [[nodiscard]] std::vector<Guest>& guests() { return guests_; }

  /// The ranks of at most that many engines, the complete ones first.
  [[nodiscard]] std::vector<Applicant> pick(int engines) const;
  /// Takes out the engines all of whose ranks are introduced.
  [[nodiscard]] std::vector<std::vector<Guest>> take_introduced();

 private:
  using Engine = std::vector<const Guest*>;

  /// By number, each in the order in which its ranks came.
  [[nodiscard]] std::vector<Engine> engines() const;

  std::vector<Guest> guests_;
};

}  // namespace weightcast::world
