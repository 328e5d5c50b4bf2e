#include "support/gpu_double/communicator.hpp"

#include <chrono>

#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {
namespace {

/// Long enough for the caller to get to the stream first.
constexpr std::chrono::microseconds kJobDelay{50};

}  // namespace

Communicator::Communicator(const std::string& name, int own_rank, int ranks)
    : rank(own_rank), size(ranks), mesh_(name, own_rank, ranks) {
  start([this] {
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
    const ncclResult_t result = mesh_.make_contact(group);
    if (result == ncclSuccess) {
      stream_->enqueue([this, group = std::move(group)] { fail(mesh_.run(group)); });
    }
    return result;
  });
}

void Communicator::finalize(bool for_ever) {
  finalized = true;
  start([this, for_ever] {
    if (stream_) {
      stream_->synchronize();
    }
    if (for_ever) {
      error_.wait(ncclSuccess);
    }
    return ncclSuccess;
  });
}

void Communicator::fail(ncclResult_t code) {
  if (ncclResult_t none = ncclSuccess; code != none && error_.compare_exchange_strong(none, code)) {
    error_.notify_all();
    mesh_.stop();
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
