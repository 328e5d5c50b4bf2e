// Memory for the tables that kernels read and write. They travel through pinned memory, because a
// copy to or from any other memory may wait for the stream.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>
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

  /// Like `take`, but the GPU's array is zero for later work on `stream`. One upload clears a whole
  /// chunk, so a pool serves either this or `take`, and its users follow one another on the GPU.
  template <typename T>
  [[nodiscard]] Mirrored<T> take_zeroed(std::size_t count, cudaStream_t stream) {
    zero_if_unused(chunk_for(count * sizeof(T)), stream);
    return take<T>(count);
  }

  /// Downloads all that has been taken, with one copy for each chunk.
  void download(cudaStream_t stream) const;

  /// Makes sure that, after `reuse`, takes of that many bytes in all need no allocation. Each take
  /// counts as rounded up to kGranule.
  void reserve(std::size_t bytes);
  static constexpr std::size_t kGranule = alignof(std::max_align_t);

  /// Returns how many bytes can be taken now without an allocation.
  [[nodiscard]] std::size_t room() const;

  /// Makes all of the pool's memory available again. The GPU must have finished with it.
  void reuse();

 private:
  struct Chunk {
    std::shared_ptr<std::byte> pinned;
    std::shared_ptr<std::byte> gpu;
    std::size_t capacity;
    std::size_t used = 0;

    [[nodiscard]] Mirrored<std::byte> part(std::size_t start, std::size_t bytes) const {
      return {{pinned.get() + start, bytes}, gpu.get() + start};
    }
  };

  Mirrored<std::byte> take_bytes(std::size_t bytes);
  Chunk& chunk_for(std::size_t bytes);
  Chunk& add_chunk(std::size_t bytes);
  static void zero_if_unused(const Chunk& chunk, cudaStream_t stream);

  int gpu_;
  std::vector<Chunk> chunks_;  ///< each at least twice the size of the one before
};

/// Keeps tables on the GPU from one batch of launches to the next. A table is found by comparing
/// all of its bytes, so none can be stale. The cache holds at most three times its largest batch.
class TableCache {
 public:
  explicit TableCache(int gpu) : pool_(gpu) {}

  /// Makes sure that a batch of that many bytes needs no allocation, and is kept for the next.
  void reserve(std::size_t bytes);

  /// May forget all tables, so the GPU must have finished with them.
  void begin_batch();

  /// The GPU's replica, for work that follows all earlier work of the batch, and is on `stream`.
  [[nodiscard]] const std::byte* keep(std::span<const std::byte> table, cudaStream_t stream);

 private:
  TablePool pool_;
  std::unordered_map<std::string_view, const std::byte*> replicas_;  ///< keyed by the pinned copy
  std::size_t reserved_ = 0;
  std::size_t held_ = 0;
  std::size_t batch_ = 0;
  std::size_t largest_batch_ = 0;
};

}  // namespace weightcast::device
