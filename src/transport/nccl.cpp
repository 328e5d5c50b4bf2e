#include "transport/nccl.hpp"

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <thread>
#include <utility>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {
namespace {

using device::CudaEvent;
using device::OnGpu;

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 14, 0), "non-blocking calls came in NCCL 2.14");

/// Peers have this long to finalize, after which the communicator is aborted instead.
constexpr std::chrono::seconds kFinalizeLimit{2};
/// A caller waits this long for a teardown, which then goes on in the background.
constexpr std::chrono::seconds kTeardownLimit{4};

void check_nccl(ncclResult_t code, std::string_view doing) {
  if (code == ncclSuccess || code == ncclInProgress) {
    return;
  }
  const std::string message = text("NCCL failed while ", doing, ": ", ncclGetErrorString(code));
  if (code == ncclRemoteError) {
    throw RemoteFailure(message);
  }
  throw Failure(message);
}

/// Whether the last call has been carried out, which for a group means only that it is enqueued.
/// Until then the communicator and its stream must be left alone. Throws after any error.
bool ready(ncclComm_t comm, std::string_view doing) {
  ncclResult_t state = ncclInProgress;
  check_nccl(ncclCommGetAsyncError(comm, &state), doing);
  check_nccl(state, doing);
  return state == ncclSuccess;
}

/// What is left to do once a connection is over.
struct Teardown {
  int gpu;
  ncclComm_t comm;
  std::shared_ptr<CUstream_st> stream;
  bool healthy;
  std::shared_ptr<void> lent;

  /// Destroy and Abort free memory, so they wait for all work on the GPU, even another library's
  /// that will never end. They get a thread of their own.
  static void start(Teardown teardown) noexcept {
    const auto work = std::make_shared<Teardown>(std::move(teardown));
    try {
      std::packaged_task<void()> task([work] { work->run(); });
      const std::future<void> finished = task.get_future();
      std::thread thread(std::move(task));
      if (finished.wait_for(kTeardownLimit) == std::future_status::ready) {
        thread.join();
      } else {
        thread.detach();
        log::warn("NCCL is slow to shut down, and is left to finish in the background");
      }
    } catch (const std::system_error& error) {
      log::warn(text("cannot shut NCCL down: ", error.what()));
      keep_for_ever(work);
    }
  }

 private:
  void run() {
    try {
      const OnGpu on(gpu);
      const ncclResult_t code = healthy && finalize() ? ncclCommDestroy(comm) : ncclCommAbort(comm);
      if (code != ncclSuccess) {
        throw Failure(ncclGetErrorString(code));
      }
      device::check_cuda(cudaStreamSynchronize(stream.get()), "waiting for NCCL's kernels to stop");
      lent.reset();
      stream.reset();
    } catch (const Failure& failure) {
      log::warn(text("NCCL did not shut down, so its buffers are kept: ", failure.what()));
      keep_for_ever(std::move(lent));
    }
  }

  /// Destroy frees nothing unless this has succeeded.
  [[nodiscard]] bool finalize() const {
    constexpr std::string_view kDoing = "finalizing";
    try {
      if (!ready(comm, kDoing)) {
        return false;
      }
      check_nccl(ncclCommFinalize(comm), kDoing);
      const Clock::time_point deadline = Clock::now() + kFinalizeLimit;
      for (const Backoff backoff; Clock::now() < deadline; backoff.pause()) {
        if (ready(comm, kDoing)) {
          return true;
        }
      }
    } catch (const Failure& failure) {
      log::debug(failure.what());
    }
    return false;
  }
};

/// A round is one group. All go on one stream, which orders a send after the receive that feeds it.
class NcclConnection final : public Connection {
 public:
  NcclConnection(int gpu, int rank, int size, const ncclUniqueId& id)
      : gpu_(gpu), stream_(device::make_stream(gpu)) {
    const OnGpu on(gpu_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    try {
      check_nccl(ncclCommInitRankConfig(&comm_, size, id, rank, &config), "connecting");
    } catch (const Failure&) {
      close(false, nullptr);
      throw;
    }
  }

  ~NcclConnection() override {
    close(established_ && waiting_.empty() && !launching_ && running_.empty(), nullptr);
  }

  void post(Round round) override { waiting_.push_back(admit(std::move(round))); }

  std::size_t poll() override {
    const OnGpu on(gpu_);
    // Kernels also exit on an error, so an event counts only if NCCL reports none *after* it.
    const auto unfinished = std::ranges::find_if_not(running_, &CudaEvent::done);
    const auto completed = static_cast<std::size_t>(unfinished - running_.begin());
    if (!ready(comm_, established_ ? "moving weights" : "connecting")) {
      return 0;
    }
    established_ = true;
    running_.erase(running_.begin(), unfinished);

    // Another thread launches the group, so an event recorded any sooner could precede it.
    if (launching_) {
      running_.emplace_back(gpu_).record(stream_.get());
      launching_ = false;
    }
    if (!waiting_.empty()) {
      launching_ = true;
      launch(waiting_.front());
      waiting_.pop_front();
    }
    return completed;
  }

  [[nodiscard]] bool established() const override { return established_; }

  void abort(std::shared_ptr<void> lent) noexcept override { close(false, std::move(lent)); }

 private:
  /// Closes the group whatever happens, since an open one would swallow this thread's next calls.
  void launch(const Round& round) {
    check_nccl(ncclGroupStart(), "starting a round");
    try {
      for (const Transfer& transfer : round) {
        check_nccl(add(transfer), "adding to a round");
      }
    } catch (const Failure&) {
      ncclGroupEnd();
      throw;
    }
    check_nccl(ncclGroupEnd(), "launching a round");
  }

  ncclResult_t add(const Transfer& transfer) {
    const auto& [kind, peer, bytes] = transfer;
    if (kind == Transfer::Kind::send) {
      return ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream_.get());
    }
    if (kind == Transfer::Kind::receive) {
      return ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream_.get());
    }
    return ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), ncclUint8, peer, comm_,
                         stream_.get());
  }

  void close(bool healthy, std::shared_ptr<void> lent) noexcept {
    if (comm_ != nullptr) {
      Teardown::start(
          {gpu_, std::exchange(comm_, nullptr), std::move(stream_), healthy, std::move(lent)});
    }
  }

  int gpu_;
  std::shared_ptr<CUstream_st> stream_;
  ncclComm_t comm_ = nullptr;
  bool established_ = false;
  // A round passes through these three.
  std::deque<Round> waiting_;
  bool launching_ = false;
  std::deque<CudaEvent> running_;
};

/// An invitation is a unique id. Its maker's process must live until all ranks have connected.
class NcclConnector final : public Connector {
 public:
  NcclConnector(int gpu, int rank, int size) : gpu_(gpu), rank_(rank), size_(size) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::gpu; }

  Bytes invite() override {
    const OnGpu on(gpu_);
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "making an id");
    const auto bytes = std::as_bytes(std::span(&id, 1));
    return {bytes.begin(), bytes.end()};
  }

  std::unique_ptr<Connection> connect(const Bytes& invitation) override {
    ncclUniqueId id{};
    if (invitation.size() != sizeof id) {
      throw Failure("the invitation is not one from the NCCL transport");
    }
    std::memcpy(&id, invitation.data(), sizeof id);
    return std::make_unique<NcclConnection>(gpu_, rank_, size_, id);
  }

 private:
  int gpu_;
  int rank_;
  int size_;
};

}  // namespace

std::string nccl_version() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "telling its version");
  return text(version / 10000, '.', version / 100 % 100, '.', version % 100);
}

std::vector<std::string> describe_nccl() {
  // Unset, it is on wherever the driver allows.
  const char* cumem = std::getenv("NCCL_CUMEM_ENABLE");
  const bool cumem_is_off = cumem != nullptr && std::string_view(cumem) == "0";
  return {"NCCL " + nccl_version(),
          cumem_is_off ? "NCCL_CUMEM_ENABLE=0" : "NCCL_CUMEM_ENABLE on or unset"};
}

std::unique_ptr<Connector> nccl_connector(int gpu, int rank, int size) {
  // The variable overrides a communicator's own setting.
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::strtol(blocking, nullptr, 0) != 0) {
    throw UsageError(text("NCCL_COMM_BLOCKING=", blocking,
                          " would let a lost rank hang the others; unset it, or use the MPI "
                          "transport"));
  }
  return std::make_unique<NcclConnector>(gpu, rank, size);
}

}  // namespace weightcast::transport
