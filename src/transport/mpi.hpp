// The transport for buffers in host memory.
#pragma once

#include <mpi.h>

#include <memory>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// Each connection is a duplicate of `parent`, which must have `MPI_ERRORS_RETURN`, serve nothing
/// else, and outlive the connector and its connections.
[[nodiscard]] std::unique_ptr<Connector> mpi_connector(MPI_Comm parent);

}  // namespace weightcast::transport
