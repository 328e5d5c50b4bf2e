#include "support/gpu_double/communicator.hpp"

#include <chrono>

#include "support/gpu_double/context.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {
namespace {

/// Long enough for the caller to get to the stream first.
constexpr std::chrono::microseconds kJobDelay{50};
/// The buffers that a new link needs.
constexpr std::int64_t kLinkBytes = std::int64_t{160} << 20;

}  // namespace

std::atomic<const char*>& last_warning() {
  static std::atomic<const char*> warning = "";
  return warning;
}

Communicator::Communicator(const std::string& name, int own_rank, int ranks)
    : rank(own_rank), size(ranks), mesh_(name, own_rank, ranks) {
  start([this] {
    if (const auto fault = enter("bootstrap")) {
      last_warning() = "Bootstrap : no socket interface found";
      return static_cast<ncclResult_t>(*fault);
    }
    const ncclResult_t result = mesh_.connect();
    connected_ = result == ncclSuccess;
    return result;
  });
}

Communicator::~Communicator() {
  fail(ncclInternalError);
  if (job_.joinable()) {
    job_.join();
  }
  if (stream_) {
    stream_->launching = false;
  }
  Stream::synchronize_all();
}

ncclResult_t Communicator::poll() {
  if (working_) {
    return ncclInProgress;
  }
  if (job_.joinable()) {
    job_.join();
    if (stream_) {
      stream_->launching = false;
    }
  }
  const ncclResult_t error = error_;
  error_seen_ = error != ncclSuccess;
  return error;
}

bool Communicator::require_ready(const char* function) {
  return require(!job_.joinable(), function,
                 " was called while the communicator was in progress") &&
         require(!error_seen_, function, " was called after an error, when only abort is left");
}

void Communicator::launch(std::vector<Operation> group, const std::shared_ptr<Stream>& stream) {
  stream_ = stream;
  stream_->launching = true;
  start([this, group = std::move(group)]() mutable {
    const ncclResult_t result = make_contact(group);
    if (result == ncclSuccess) {
      pass_context_lock();
      stream_->enqueue([this, group = std::move(group)] { run_kernel(group); });
    }
    return result;
  });
}

ncclResult_t Communicator::make_contact(const std::vector<Operation>& group) {
  if (mesh_.is_first_contact(group)) {
    if (const auto fault = enter("first contact")) {
      last_warning() = "socketPollConnect: connect returned No route to host";
      return static_cast<ncclResult_t>(*fault);
    }
    if (!has_room_for(kLinkBytes)) {
      last_warning() = "Cuda failure 2 'out of memory'";
      return ncclUnhandledCudaError;
    }
  }
  return mesh_.make_contact(group);
}

/// A kernel knows nothing of a lost peer, which NCCL's proxy thread reports.
void Communicator::run_kernel(const std::vector<Operation>& group) {
  const ncclResult_t result = mesh_.run(group);
  if (result == ncclRemoteError) {
    note_error(result);
    stopped_.wait(false);
  } else {
    fail(result);
  }
}

void Communicator::finalize(bool for_ever) {
  finalized = true;
  start([this, for_ever] {
    if (stream_) {
      stream_->synchronize();
    }
    if (for_ever) {
      stopped_.wait(false);
    }
    return ncclSuccess;
  });
}

void Communicator::note_error(ncclResult_t code) {
  ncclResult_t none = ncclSuccess;
  error_.compare_exchange_strong(none, code);
}

void Communicator::fail(ncclResult_t code) {
  if (code != ncclSuccess) {
    note_error(code);
    mesh_.stop();
    stopped_ = true;
    stopped_.notify_all();
  }
}

void Communicator::drop() {
  if (connected_) {
    mesh_.drop();
  }
  fail(ncclSystemError);
}

void Communicator::start(std::function<ncclResult_t()> job) {
  working_ = true;
  job_ = std::thread([this, job = std::move(job)] {
    std::this_thread::sleep_for(kJobDelay);
    fail(job());
    working_ = false;
  });
}

}  // namespace weightcast::test::gpu_double
