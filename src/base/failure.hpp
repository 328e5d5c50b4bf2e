#pragma once

#include "weightcast/error.hpp"

namespace weightcast {

/// MPI, NCCL or CUDA failed on this rank. The update adds the rank and the phase, and throws it
/// everywhere as a TransportError.
class Failure : public Error {
 public:
  using Error::Error;
};

}  // namespace weightcast
