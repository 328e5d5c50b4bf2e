// A block of GPU threads, as a kernel sees it. A kernel is plain C++ over this class, so that tests
// can run its whole grid on the host, where one thread takes the turn of each in every step.
//
// A kernel is a trivially copyable type, which is its one argument, with:
//   unsigned blocks() const                           the size of its grid
//   WEIGHTCAST_HOST_DEVICE void run(Block) const      the work of one block
#pragma once

#include <array>

#ifdef __CUDACC__
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#endif

#include "base/host_device.hpp"

// Declares a variable in the block's shared memory. It starts with no particular value.
#ifdef __CUDA_ARCH__
#define WEIGHTCAST_SHARED __shared__
#else
#define WEIGHTCAST_SHARED
#endif

namespace weightcast::kernels {

inline constexpr unsigned kThreadsPerWarp = 32;
inline constexpr unsigned kThreadsPerBlock = 256;

/// A value that each thread keeps from one step to the next. A thread uses only its own.
template <typename T>
class PerThread {
 public:
#ifdef __CUDA_ARCH__
  __device__ T& operator[](unsigned /*thread*/) { return value_; }

 private:
  T value_{};
#else
  WEIGHTCAST_HOST_DEVICE T& operator[](unsigned thread) { return values_[thread]; }

 private:
  std::array<T, kThreadsPerBlock> values_{};
#endif
};

/// All of a block's threads run the code between these calls, so it must take the same branches in
/// each, and write nothing but local variables.
class Block {
 public:
  WEIGHTCAST_HOST_DEVICE explicit Block(unsigned index) : index_(index) {}

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE unsigned index() const { return index_; }

  /// Runs `work(thread)` in every thread, in no particular order. What it writes to memory may not
  /// be read by another thread of the launch.
  template <typename Work>
  WEIGHTCAST_HOST_DEVICE static void each_thread(Work work) {
#ifdef __CUDA_ARCH__
    work(threadIdx.x);
#else
    for (unsigned thread = kThreadsPerBlock; thread-- > 0;) {
      work(thread);
    }
#endif
  }

  /// Like `each_thread`, between two barriers. So it may overwrite what the block's threads have
  /// read, and afterwards they may read what it has written.
  template <typename Work>
  WEIGHTCAST_HOST_DEVICE static void exchange(Work work) {
#ifdef __CUDA_ARCH__
    __syncthreads();
    each_thread(work);
    __syncthreads();
#else
    each_thread(work);
#endif
  }

  /// Gives each thread the values of its group of `Width` adjacent threads, combined. `Width` is a
  /// power of two up to a warp, or the whole block. The order of combining must not matter.
  template <unsigned Width, typename T, typename Combine>
  WEIGHTCAST_HOST_DEVICE static void all_reduce(PerThread<T>& values, Combine combine) {
    static_assert(kThreadsPerWarp % Width == 0 || Width == kThreadsPerBlock);
#ifdef __CUDA_ARCH__
    T& own = values[threadIdx.x];
    if constexpr (Width <= kThreadsPerWarp) {
      namespace cg = cooperative_groups;
      own = cg::reduce(cg::tiled_partition<Width>(cg::this_thread_block()), own, combine);
    } else {
      using Reduce = cub::BlockReduce<T, kThreadsPerBlock>;
      __shared__ typename Reduce::TempStorage storage;
      __shared__ T total;
      const T in_first_thread = Reduce(storage).Reduce(own, combine);
      exchange([&](unsigned thread) {
        if (thread == 0) {
          total = in_first_thread;
        }
      });
      own = total;
    }
#else
    for (unsigned first = 0; first < kThreadsPerBlock; first += Width) {
      T total = values[first];
      for (unsigned thread = first + 1; thread < first + Width; ++thread) {
        total = combine(total, values[thread]);
      }
      for (unsigned thread = first; thread < first + Width; ++thread) {
        values[thread] = total;
      }
    }
#endif
  }

  /// Replaces each thread's value with the sum of those before it, and returns the sum of all.
  template <typename T>
  WEIGHTCAST_HOST_DEVICE static T exclusive_sum(PerThread<T>& values) {
    T total{};
#ifdef __CUDA_ARCH__
    using Scan = cub::BlockScan<T, kThreadsPerBlock>;
    __shared__ typename Scan::TempStorage storage;
    Scan(storage).ExclusiveSum(values[threadIdx.x], values[threadIdx.x], total);
    __syncthreads();  // the next call uses the same storage
#else
    for (unsigned thread = 0; thread < kThreadsPerBlock; ++thread) {
      const T own = values[thread];
      values[thread] = total;
      total += own;
    }
#endif
    return total;
  }

 private:
  unsigned index_;
};

}  // namespace weightcast::kernels
