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

/// Runs `work` where no update is there to do that. `rank` is -1 before there are ranks.
auto outside_update(int rank, std::string_view context, const auto& work) {
  try {
    return work();
  } catch (const Failure& failure) {
    throw TransportError(rank, text(context, ": ", failure.what()));
  }
}

}  // namespace weightcast
