// Memory for the tables that kernels read and write. They travel through pinned memory, because a
// copy to or from any other memory may wait for the stream.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/cuda_call.hpp"

namespace weightcast::device {

/// An array in pinned memory, and its replica on the GPU.
template <typename T>
struct Mirrored {
  std::span<T> pinned;
  T* gpu;

  void upload(cudaStream_t stream) const {
    check_cuda(
        cudaMemcpyAsync(gpu, pinned.data(), pinned.size_bytes(), cudaMemcpyHostToDevice, stream),
        "uploading a kernel's table");
  }

  void download(cudaStream_t stream) const {
    check_cuda(
        cudaMemcpyAsync(pinned.data(), gpu, pinned.size_bytes(), cudaMemcpyDeviceToHost, stream),
        "downloading a kernel's results");
  }
};

/// A pool frees nothing while it lives, since freeing would wait for the whole GPU. After `reuse`,
/// the same requests are served again without allocating.
class TablePool {
 public:
  explicit TablePool(int gpu) : gpu_(gpu) {}

  template <typename T>
  [[nodiscard]] Mirrored<T> take(std::size_t count) {
    const Mirrored<std::byte> bytes = take_bytes(count * sizeof(T));
    return {{reinterpret_cast<T*>(bytes.pinned.data()), count}, reinterpret_cast<T*>(bytes.gpu)};
  }

  /// Makes sure that, after `reuse`, takes of that many bytes in all need no allocation. Each take
  /// counts as rounded up to kGranule.
  void reserve(std::size_t bytes);
  static constexpr std::size_t kGranule = alignof(std::max_align_t);

  /// Makes all of the pool's memory available again. The GPU must have finished with it.
  void reuse();

 private:
  struct Chunk {
    std::shared_ptr<std::byte> pinned;
    std::shared_ptr<std::byte> gpu;
    std::size_t capacity;
    std::size_t used = 0;
  };

  Mirrored<std::byte> take_bytes(std::size_t bytes);
  Chunk& add_chunk(std::size_t bytes);

  int gpu_;
  std::vector<Chunk> chunks_;  ///< each at least twice the size of the one before
};

}  // namespace weightcast::device
