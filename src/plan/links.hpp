// Lists the peers that each rank talks to under a plan, and the cost of connecting them.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

#include "plan/plan.hpp"

namespace weightcast::plan {

/// One direction between a rank and a peer, or the ring that a broadcast from that peer goes round.
struct Link {
  enum class Kind : std::uint8_t { send, receive, broadcast };

  Kind kind;
  int peer;

  auto operator<=>(const Link&) const = default;
};

using Links = std::set<Link>;

/// Each rank's links. Only two broadcast roots are listed, since two use every edge of the ring.
[[nodiscard]] std::vector<Links> find_links(const Roster& roster, const Plan& plan);

/// Rounds that use each of a rank's links once. They have one order on all ranks, with both ends of
/// a link in the same round, and at most `largest` links in each. `largest` must be 2 or more.
[[nodiscard]] std::vector<std::vector<Link>> handshake_rounds(const Links& links, int rank,
                                                              std::size_t largest);

/// The GPU memory of the buffers that NCCL makes for a rank's links, at the most channels.
[[nodiscard]] std::int64_t count_nccl_bytes(const Roster& roster, const Links& links, int rank);

}  // namespace weightcast::plan
