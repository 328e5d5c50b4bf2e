// Lets one test run on the host, on the GPU test double and on a real GPU.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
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

/// Uninitialised bytes on this run's device, which only `copy_now` and the GPU may touch.
/// support/tensors.hpp makes other tensors from them.
[[nodiscard]] at::Tensor device_bytes(std::int64_t count);

/// Copies between any two kinds of memory, and has finished when it returns. It waits for no
/// stream, so a test that reads too early sees the old bytes.
void copy_now(void* to, const void* from, std::size_t bytes);

/// Puts `work` on this thread's current stream, to run after `delay`. The host runs it in the call.
/// CUDA forbids `work` to use the GPU: to touch a device tensor in stream order, call its `copy_`.
void enqueue(std::chrono::milliseconds delay, const std::function<void()>& work);

/// Waits for this thread's current stream.
void synchronize();

/// Runs `body` with a new stream as this thread's current one, and does not wait for that stream.
/// Threads otherwise share the default stream, as in torch.
void on_new_stream(const std::function<void()>& body);

}  // namespace weightcast::test
