// Lets one test run on the host, on the GPU test double and on a real GPU.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <span>

namespace at {
class Tensor;
}

namespace weightcast::test {

/// True on the double too.
[[nodiscard]] bool has_gpu();

/// Ranks that give one number have one GPU of the double between them, until the test ends.
void share_device(int number);

/// On the double, `tap` gets the bytes of each transfer that NCCL has brought, until the test ends.
void tap_gpu_transport(const std::function<void(std::span<std::byte>)>& tap);

/// A tensor on this run's device that shares `host`'s memory, so a test fills and checks `host`.
/// On the double it reports `cuda:0`, and has an address, a dtype, sizes and strides, but no ATen
/// operator except `copy_` works on it, not even a view: take views of `host` first. On the host it
/// is `host`.
[[nodiscard]] at::Tensor on_device(const at::Tensor& host);

/// Puts `work` on this thread's current stream, to run after `delay`. The host runs it in the call.
void enqueue(std::chrono::milliseconds delay, const std::function<void()>& work);

/// Waits for this thread's current stream.
void synchronize();

/// Runs `body` with a new stream as this thread's current one, and does not wait for that stream.
/// Threads otherwise share the default stream, as in torch.
void on_new_stream(const std::function<void()>& body);

}  // namespace weightcast::test
