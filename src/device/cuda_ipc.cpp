#include "device/cuda_ipc.hpp"

#include <cstring>
#include <map>
#include <mutex>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"

namespace weightcast::device {
namespace {

/// cudaMalloc suballocates smaller sizes from one block, all of which an IPC handle would expose.
constexpr std::size_t kGranule = std::size_t{2} << 20U;

/// CUDA refuses to open a handle in the process that made it, where threads may be ranks too.
class OwnExports {
 public:
  void add(const Export& exported) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(by_handle_, [](const auto& entry) { return entry.second.expired(); });
    by_handle_[exported.handle] = exported.data;
  }

  std::shared_ptr<std::byte> find(const Bytes& handle) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_handle_.find(handle);
    return found == by_handle_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::map<Bytes, std::weak_ptr<std::byte>> by_handle_;
};

OwnExports& own_exports() {
  static auto* const exports = new OwnExports;  // a serving thread may outlive `main`
  return *exports;
}

}  // namespace

Export export_gpu_memory(int gpu, std::size_t bytes) {
  Export exported{allocate(gpu, (bytes + kGranule - 1) / kGranule * kGranule, Memory::gpu), {}};
  const OnGpu on(gpu);
  cudaIpcMemHandle_t handle{};
  try {
    check_cuda(cudaIpcGetMemHandle(&handle, exported.data.get()), "exporting GPU memory");
  } catch (const Failure& failure) {
    throw Failure(text(failure.what(),
                       "; a tool that replaces cudaMalloc gives memory that cannot be exported, so "
                       "under torch_memory_saver call update() inside its disable(), or else turn "
                       "share_rings off on every rank"));
  }
  const auto words = std::as_bytes(std::span(&handle, 1));
  exported.handle.assign(words.begin(), words.end());
  own_exports().add(exported);
  return exported;
}

std::shared_ptr<std::byte> map_gpu_memory(int gpu, const Bytes& handle) {
  if (std::shared_ptr<std::byte> own = own_exports().find(handle)) {
    return own;
  }
  cudaIpcMemHandle_t native{};
  if (handle.size() != sizeof native) {
    throw Failure("the handle is not a CUDA IPC handle");
  }
  std::memcpy(&native, handle.data(), sizeof native);
  return open_ipc(gpu, native);
}

}  // namespace weightcast::device
