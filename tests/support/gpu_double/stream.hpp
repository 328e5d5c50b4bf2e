#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace weightcast::test::gpu_double {

/// A thread that does its work in order, and always starts late.
class Stream {
 public:
  /// Null is the default stream. Fails the test, and gives that one, for an unknown handle.
  [[nodiscard]] static std::shared_ptr<Stream> find(cudaStream_t handle);
  [[nodiscard]] static cudaStream_t create();
  /// Waits for its work.
  static void destroy(cudaStream_t handle);
  static void synchronize_all();

  Stream();
  ~Stream();

  /// `work` and its captures are gone by the time that the stream has reached the next mark.
  void enqueue(std::function<void()> work);
  /// The same, for the user of the stream, who must leave it alone while NCCL is launching on it.
  void submit(std::function<void()> work);

  /// Stands for the work enqueued so far.
  [[nodiscard]] std::uint64_t mark();
  [[nodiscard]] bool reached(std::uint64_t mark);
  void await(std::uint64_t mark);
  void synchronize() { await(mark()); }

  /// From `ncclGroupEnd` until its caller has seen the outcome.
  std::atomic<bool> launching = false;

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::uint64_t enqueued_ = 0;
  std::uint64_t finished_ = 0;
  bool closing_ = false;
  std::thread worker_;
};

}  // namespace weightcast::test::gpu_double
