#include "benchmarks/gpu/timing.hpp"

#include <future>

#include "base/backoff.hpp"
#include "device/cuda_call.hpp"

namespace weightcast::benchmark {
namespace {

using device::check_cuda;

constexpr int kWarmUps = 2;

/// An event that takes the time, recorded on the current stream.
class Timestamp final : public device::Event {
 public:
  explicit Timestamp(int gpu) : event_(gpu, cudaEventDefault) {
    event_.record(device::current_stream(gpu));
  }

  bool done() override { return event_.done(); }

  [[nodiscard]] double seconds_since(const Timestamp& start) {
    await(event_);
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start.event_.handle(), event_.handle()),
               "reading two events");
    return milliseconds / 1e3;
  }

 private:
  device::CudaEvent event_;
};

/// Stops the current stream until the result is set or destroyed. A call that loads a kernel or
/// allocates may wait for the stream, so the stream goes on by itself after a while.
[[nodiscard]] std::promise<void> hold_stream(int gpu) {
  using Released = std::future<void>;
  std::promise<void> release;
  const auto wait = [](void* boxed) {
    const std::unique_ptr<Released> released(static_cast<Released*>(boxed));
    released->wait_for(std::chrono::milliseconds(100));
  };
  check_cuda(
      cudaLaunchHostFunc(device::current_stream(gpu), wait, new Released(release.get_future())),
      "holding a stream");
  return release;
}

}  // namespace

void wait_until(std::string_view what, const std::function<bool()>& done) {
  const Clock::time_point deadline = deadline_in(kPatience);
  for (const Backoff backoff; !done(); backoff.pause()) {
    if (Clock::now() > deadline) {
      throw std::runtime_error(text(what, " did not finish within ", kPatience.count(), " s"));
    }
  }
}

void await(device::Event& event) {
  wait_until("the GPU", [&] { return event.done(); });
}

double time_call(const Bench& bench, const Work& work) {
  const std::optional<int> gpu = bench.gpu();
  if (!gpu) {
    return seconds(work);
  }
  const device::OnGpu on(*gpu);
  Timestamp start(*gpu);
  await(start);  // Otherwise the host could work while earlier kernels put the start off.
  work();
  return Timestamp(*gpu).seconds_since(start);
}

double time_kernels(const Bench& bench, const Work& work) {
  const std::optional<int> gpu = bench.gpu();
  if (!gpu) {
    return seconds(work);
  }
  const device::OnGpu on(*gpu);
  std::promise<void> release = hold_stream(*gpu);
  const Timestamp start(*gpu);
  work();
  Timestamp end(*gpu);
  release.set_value();
  return end.seconds_since(start);
}

Measurement measure(std::int64_t bytes, int samples, const std::function<double()>& work,
                    const std::function<double()>& copy) {
  std::vector<double> times;
  std::vector<double> copy_times;
  for (int sample = -kWarmUps; sample < samples; ++sample) {
    const double copy_time = copy();
    const double time = work();
    if (sample >= 0) {
      copy_times.push_back(copy_time);
      times.push_back(time);
    }
  }
  return {bytes, median(times), median(copy_times)};
}

}  // namespace weightcast::benchmark
