#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "support/gpu_double/mesh.hpp"
#include "support/gpu_double/stream.hpp"

namespace weightcast::test::gpu_double {

/// What `ncclGetLastError` gives.
[[nodiscard]] std::atomic<const char*>& last_warning();

/// A non-blocking communicator. Each call starts a job on another thread, and its caller must see
/// that job end, through `poll`, before the next.
class Communicator {
 public:
  Communicator(const std::string& name, int own_rank, int ranks);
  /// Stops the job and the kernels, and like the real one waits for the whole GPU.
  ~Communicator();

  [[nodiscard]] ncclResult_t poll();
  /// Fails the test unless the last job is known to have succeeded.
  [[nodiscard]] bool require_ready(const char* function);

  void launch(std::vector<Operation> group, const std::shared_ptr<Stream>& stream);
  void finalize(bool for_ever);
  /// Tells the job and the kernels to stop. The first error stays.
  void fail(ncclResult_t code);
  void drop();

  const int rank;
  const int size;
  bool finalized = false;
  std::atomic<bool> revoked = false;
  /// Held by whichever thread is inside a call, or has the communicator in an open group.
  std::recursive_mutex caller;

 private:
  void start(std::function<ncclResult_t()> job);
  void note_error(ncclResult_t code);
  [[nodiscard]] ncclResult_t make_contact(const std::vector<Operation>& group);
  void run_kernel(const std::vector<Operation>& group);

  Mesh mesh_;
  std::atomic<bool> connected_ = false;
  std::atomic<ncclResult_t> error_ = ncclSuccess;
  std::atomic<bool> stopped_ = false;
  bool error_seen_ = false;
  std::atomic<bool> working_ = false;
  std::thread job_;                 ///< joined once the caller has seen it end
  std::shared_ptr<Stream> stream_;  ///< of the last group
};

}  // namespace weightcast::test::gpu_double
