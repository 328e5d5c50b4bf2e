// The NCCL calls on one non-blocking communicator. Errors are Failures.
#pragma once

#include <nccl.h>

#include <memory>
#include <mutex>
#include <string_view>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// Throws a Failure, in NCCL's own words, unless `code` is a success or a call in progress.
void check_nccl(ncclResult_t code, std::string_view doing);

/// One rank's place in a communicator.
struct NcclRank {
  int gpu;
  int rank;
  int size;
  int channels;  ///< for each peer on another node
};

/// One thread may call `abort` while another is in `ready` or `launch`. Each calling thread must
/// have selected the GPU.
class NcclCommunicator {
 public:
  explicit NcclCommunicator(int gpu);

  /// Begins to connect. From here on, even if it throws, `destroy` or `abort` must succeed.
  void start(const NcclRank& self, const ncclUniqueId& id);

  /// Whether the last call has been carried out, which for a group means only that it is enqueued.
  /// Until then the communicator and its stream must be left alone. Throws after any error.
  [[nodiscard]] bool ready(std::string_view doing);
  /// Begins to enqueue the round as one group.
  void launch(const Round& round);
  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  // These two free memory, so they wait for all work on the GPU, even another library's.
  /// Shuts an idle communicator down gracefully. Returns false if it must be aborted instead.
  [[nodiscard]] bool destroy();
  /// Tells the kernels to exit, and waits for no CUDA call before it has told them.
  void abort();

 private:
  [[nodiscard]] std::unique_lock<std::timed_mutex> lock_for_call();
  [[nodiscard]] ncclResult_t add(const Transfer& transfer);
  void revoke();
  [[nodiscard]] bool finalize();

  std::shared_ptr<CUstream_st> stream_;
  std::timed_mutex calling_;  // held around NCCL's calls, and never around one of CUDA's
  ncclComm_t comm_ = nullptr;
  std::mutex revoking_;  // keeps a revoke from racing with ncclGroupEnd
  bool is_revoked_ = false;
};

}  // namespace weightcast::transport
