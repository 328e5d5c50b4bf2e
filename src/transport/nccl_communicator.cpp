#include "transport/nccl_communicator.hpp"

#include <tuple>
#include <utility>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "base/limits.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"

namespace weightcast::transport {
namespace {

/// Peers have this long to finalize, after which the communicator is aborted instead.
constexpr std::chrono::seconds kFinalizeLimit{2};
/// A non-blocking call that takes this long is waiting for CUDA.
constexpr std::chrono::seconds kLongestCall{2};

}  // namespace

void check_nccl(ncclResult_t code, std::string_view doing) {
  if (code == ncclSuccess || code == ncclInProgress) {
    return;
  }
  std::string message = text("NCCL failed while ", doing, ": ", ncclGetErrorString(code));
  // The code seldom names the cause. The last warning may, but it can be from any communicator.
  if (const std::string_view warning = ncclGetLastError(nullptr); !warning.empty()) {
    message += text("\nNCCL's last warning was: ", warning);
  }
  if (code == ncclRemoteError) {
    throw RemoteFailure(message);
  }
  throw Failure(message);
}

NcclCommunicator::NcclCommunicator(int gpu) : stream_(device::make_stream(gpu)) {}

void NcclCommunicator::start(const NcclRank& self, const ncclUniqueId& id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  // NCCL's defaults suit an all-to-all, and leave each peer of a large job a single channel.
  config.nChannelsPerNetPeer = self.channels;
  config.minCTAs = kNcclChannelsPerNetPeer;  // a peer has at most the communicator's channels
  config.maxCTAs = kMostNcclChannels;
  check_nccl(ncclCommInitRankConfig(&comm_, self.size, id, self.rank, &config), "connecting");
}

bool NcclCommunicator::ready(std::string_view doing) {
  const std::unique_lock lock = lock_for_call();
  ncclResult_t state = ncclInProgress;
  check_nccl(ncclCommGetAsyncError(comm_, &state), doing);
  check_nccl(state, doing);
  return state == ncclSuccess;
}

/// Closes the group whatever happens, since an open group would capture this thread's next NCCL
/// calls.
void NcclCommunicator::launch(const Round& round) {
  const std::unique_lock lock = lock_for_call();
  check_nccl(ncclGroupStart(), "starting a round");
  try {
    for (const Transfer& transfer : round) {
      check_nccl(add(transfer), "adding to a round");
    }
  } catch (const Failure&) {
    ncclGroupEnd();
    throw;
  }
  const std::scoped_lock revoking(revoking_);
  if (is_revoked_) {
    // NCCL would launch the group from a thread that no abort waits for. It refuses this further
    // transfer, and so discards the group.
    std::ignore = add(round.front());
  }
  check_nccl(ncclGroupEnd(), "launching a round");
}

bool NcclCommunicator::destroy() {
  if (!finalize()) {
    return false;
  }
  check_nccl(ncclCommDestroy(std::exchange(comm_, nullptr)), "shutting down");
  return true;
}

void NcclCommunicator::abort() {
  if (comm_ == nullptr) {
    return;
  }
  // An abort frees the communicator, so no thread may be inside NCCL. One that stays there is in a
  // CUDA call that waits for the kernels. Revoking tells them to exit, and frees nothing.
  std::unique_lock lock(calling_, kLongestCall);
  if (!lock) {
    revoke();
    lock.lock();
  }
  ncclComm_t doomed = std::exchange(comm_, nullptr);
  lock.unlock();
  check_nccl(ncclCommAbort(doomed), "aborting");
}

std::unique_lock<std::timed_mutex> NcclCommunicator::lock_for_call() {
  std::unique_lock lock(calling_);
  if (comm_ == nullptr) {
    throw Failure("the NCCL communicator has been aborted");
  }
  return lock;
}

ncclResult_t NcclCommunicator::add(const Transfer& transfer) {
  const Transfer::Kind kind = transfer.kind;
  const int peer = transfer.peer;
  const std::span<std::byte> bytes = transfer.bytes;
  if (kind == Transfer::Kind::send) {
    return ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream());
  }
  if (kind == Transfer::Kind::receive) {
    return ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream());
  }
  return ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream());
}

void NcclCommunicator::revoke() {
  const std::scoped_lock revoking(revoking_);
  is_revoked_ = true;
  // The result may be an earlier error of the communicator's, and the abort follows in any case.
  const ncclResult_t code = ncclCommRevoke(comm_, NCCL_REVOKE_DEFAULT);
  log::debug(text("revoking the NCCL communicator gave: ", ncclGetErrorString(code)));
}

/// `ncclCommDestroy` frees nothing unless finalizing has succeeded.
bool NcclCommunicator::finalize() {
  constexpr std::string_view kDoing = "finalizing";
  try {
    if (!ready(kDoing)) {
      return false;
    }
    check_nccl(ncclCommFinalize(comm_), kDoing);
    const Clock::time_point deadline = Clock::now() + kFinalizeLimit;
    for (const Backoff backoff; Clock::now() < deadline; backoff.pause()) {
      if (ready(kDoing)) {
        return true;
      }
    }
  } catch (const Failure& failure) {
    log::debug(failure.what());
  }
  return false;
}

}  // namespace weightcast::transport
