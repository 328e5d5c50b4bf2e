// Which options are valid, and what they imply.
#pragma once

#include "weightcast/options.hpp"

namespace weightcast {

/// Throws UsageError for an option that is out of range, or at odds with another.
void check_options(const Options& options);

/// A valid timeout is from a millisecond to 30 days.
[[nodiscard]] bool is_valid_timeout(Seconds timeout);

/// Throws UsageError for a timeout that is not valid.
void check_join_timeout(Seconds timeout);

/// Whether the transport can send from GPU memory. Its plans assume the links of a GPU cluster.
[[nodiscard]] constexpr bool is_gpu_transport(Transport transport) {
  return transport == Transport::nccl || transport == Transport::ucx;
}

}  // namespace weightcast
