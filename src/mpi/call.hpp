// The rules for every MPI call that the library makes.
#pragma once

#include <cstddef>
#include <mutex>
#include <string_view>

namespace weightcast::control {

/// The longest message, which is below Open MPI's eager limit for TCP. Above it, a receiver can
/// crash if the sender dies in mid-rendezvous. A relay's replies would also queue behind what it is
/// itself forwarding, and leave the link idle meanwhile.
inline constexpr std::size_t kMpiSegmentBytes = std::size_t{60} << 10U;
/// Requests in flight to or from one peer. Hundreds to a stopped peer block all of shared memory.
inline constexpr std::size_t kMpiWindow = 64;

/// Held around MPI calls, so that `MPI_THREAD_SERIALIZED` is enough.
[[nodiscard]] std::unique_lock<std::mutex> lock_mpi();

/// Throws a Failure, in MPI's own words, unless `code` is `MPI_SUCCESS`.
void check_mpi(int code, std::string_view doing);

}  // namespace weightcast::control
