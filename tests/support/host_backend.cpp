#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <thread>

#include "support/backend.hpp"
#include "support/gpu.hpp"

namespace weightcast::test {

void select_backend(Options& options) { options.transport = Transport::HOST_TRANSPORT; }
void settle_backend() {}

bool has_gpu() { return false; }
void share_device(int /*number*/) {}
void tap_gpu_transport(const std::function<void(std::span<std::byte>)>& /*tap*/) {}
at::Tensor device_bytes(std::int64_t count) { return at::empty({count}, at::kByte); }

void copy_now(void* to, const void* from, std::size_t bytes) {
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void enqueue(std::chrono::milliseconds delay, const std::function<void()>& work) {
  std::this_thread::sleep_for(delay);
  work();
}

void synchronize() {}
void on_new_stream(const std::function<void()>& body) { body(); }

}  // namespace weightcast::test
