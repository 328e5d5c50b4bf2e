// Times work by CUDA events on the current stream, or on the host by its clock.
#pragma once

#include <chrono>

#include "benchmarks/gpu/bench.hpp"
#include "device/device.hpp"

namespace weightcast::benchmark {

/// No wait in the benchmark is longer.
inline constexpr std::chrono::seconds kPatience{20};

/// Throws unless `done` holds within `kPatience`.
void wait_until(std::string_view what, const std::function<bool()>& done);
void await(device::Event& event);

/// The seconds from now until the stream has finished what `work` puts on it.
[[nodiscard]] double time_call(const Bench& bench, const Work& work);

/// The same, but the stream starts only once `work` has returned. That leaves out the host's time
/// to launch kernels, which is longer than a small one runs. `work` must not wait for the stream.
[[nodiscard]] double time_kernels(const Bench& bench, const Work& work);

/// Medians, in seconds.
struct Measurement {
  std::int64_t bytes = 0;
  double seconds = 0;
  double copy_seconds = 0;  ///< of a device-to-device copy of `bytes`
};

/// Takes turns between the two, each of which gives its own seconds. The first two samples are
/// left out: they load kernels, fill pools, connect, and give deltas their base.
[[nodiscard]] Measurement measure(std::int64_t bytes, int samples,
                                  const std::function<double()>& work,
                                  const std::function<double()>& copy);

}  // namespace weightcast::benchmark
