// The transport for host memory in a World that was made with MPI.
//
// MPI cannot cancel a transfer, so an abort leaves its requests running. A ring that had any in
// flight is never freed or reused.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// What all of a World's connections share. Each has a tag of its own, never used again, so making
/// one asks nothing of any other rank, and it cannot get what was sent on an earlier one.
struct MpiFabric {
  MPI_Comm comm;               ///< has `MPI_ERRORS_RETURN`, serves nothing else, and is never freed
  std::uint64_t proposed = 0;  ///< the number of the last connection that this rank proposed
  std::uint64_t joined = 0;    ///< and of the last that it was part of
};

/// Connects the sorted `members`, this rank among them, who keep their numbers.
[[nodiscard]] std::unique_ptr<Connector> mpi_connector(std::shared_ptr<MpiFabric> fabric,
                                                       std::vector<int> members, int rank);

}  // namespace weightcast::transport
