#pragma once

#include <mpi.h>

#include <memory>

#include "control/channel.hpp"

namespace weightcast::control {

/// The messages with `tag` on `comm`, which returns errors and outlives the channel.
[[nodiscard]] std::unique_ptr<Channel> mpi_channel(MPI_Comm comm, int tag);

}  // namespace weightcast::control
