#pragma once

#include <string_view>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {

/// MPI, NCCL or CUDA failed on this rank. The update adds the rank and the phase, and throws it
/// everywhere as a TransportError.
class Failure : public Error {
 public:
  using Error::Error;
};

/// A peer closed its end of the connection.
class RemoteFailure : public Failure {
 public:
  using Failure::Failure;
};

/// An allocation failed on this rank. The update throws it everywhere as an OutOfMemoryError.
class AllocationFailure : public Failure {
 public:
  using Failure::Failure;
};

/// Runs `work`, and turns a Failure into a TransportError as an update would. `rank` is -1 before
/// there are ranks.
auto outside_update(int rank, std::string_view context, const auto& work) {
  try {
    return work();
  } catch (const Failure& failure) {
    throw TransportError(rank, text(context, ": ", failure.what()));
  }
}

}  // namespace weightcast
