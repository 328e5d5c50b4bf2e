// NCCL's functions, as far as the product uses them.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "support/gpu_double/communicator.hpp"
#include "support/gpu_double/context.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {
namespace {

using Kind = Operation::Kind;

constexpr std::size_t kLargestGroup = 256;
constexpr std::string_view kIdPrefix = "weightcast-double-";

struct Registry {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Communicator>> live;
  std::set<std::string> used_ids;
  std::atomic<int> open_groups = 0;
  ncclConfig_t last_config = NCCL_CONFIG_INITIALIZER;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

/// A communicator, and the sole right to call it. Empty if a rule was broken.
struct Claim {
  std::shared_ptr<Communicator> comm;
  std::unique_lock<std::recursive_mutex> lock;
};

Claim claim(const char* function, ncclComm_t handle) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().live.find(handle);
  if (!require(found != registry().live.end(), function, " got a communicator that is gone")) {
    return {};
  }
  std::unique_lock caller(found->second->caller, std::try_to_lock);
  if (!require(caller.owns_lock(), function, " was called while another thread was inside NCCL")) {
    return {};
  }
  return {found->second, std::move(caller)};
}

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  Claim claimed;
  cudaStream_t stream = nullptr;
  std::vector<Operation> operations;
};

Group& open_group() {
  thread_local Group group;
  return group;
}

bool conflict(const Operation& a, const Operation& b, int rank) {
  const auto writes = [rank](const Operation& it) {
    return it.kind != Kind::send && it.peer != rank;
  };
  const std::less<> before;
  return (writes(a) || writes(b)) && before(a.bytes.data(), b.bytes.data() + b.bytes.size()) &&
         before(b.bytes.data(), a.bytes.data() + a.bytes.size());
}

bool join_group(const char* function, Operation operation, ncclComm_t handle, cudaStream_t stream) {
  Group& group = open_group();
  Claim claimed = claim(function, handle);
  if (!claimed.comm || !claimed.comm->require_ready(function)) {
    return false;
  }
  const Communicator& comm = *claimed.comm;
  const auto& [kind, peer, bytes, loan] = operation;
  const auto conflicts = [&](const Operation& other) {
    return conflict(operation, other, comm.rank);
  };
  const bool allowed =
      require(!comm.finalized, function, " was called after ncclCommFinalize") &&
      require(!bytes.empty(), function, " has a count of zero, which must be skipped") &&
      require(peer >= 0 && peer < comm.size && (peer != comm.rank || kind == Kind::broadcast),
              function, " on rank ", comm.rank, " names rank ", peer) &&
      require(on_gpu(bytes.data(), bytes.size()), function,
              " got a buffer that is not on the GPU") &&
      require(group.operations.size() < kLargestGroup, "a group is so large that it may hang") &&
      require(std::ranges::none_of(group.operations, conflicts),
              "a group writes a buffer that it also uses") &&
      require(group.operations.empty() ||
                  (group.claimed.comm == claimed.comm && group.stream == stream),
              "the double takes one communicator and one stream in a group");
  if (allowed) {
    operation.loan = find_region(bytes.data(), bytes.size())->loan;
    group.operations.push_back(std::move(operation));
    group.claimed = std::move(claimed);
    group.stream = stream;
  }
  return allowed;
}

bool is_revoked(ncclComm_t handle) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().live.find(handle);
  return found != registry().live.end() && found->second->revoked;
}

/// A call outside any group is a group of one. A failed call fails its group.
ncclResult_t add(const char* function, Kind kind, const void* data, std::size_t count,
                 ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  auto result = static_cast<ncclResult_t>(enter_on_gpu(function).value_or(ncclSuccess));
  if (is_revoked(handle)) {
    result = ncclInvalidUsage;
  }
  pass_context_lock();  // NCCL asks CUDA whether the stream is capturing
  const std::span bytes(static_cast<std::byte*>(const_cast<void*>(data)), count);
  if (result == ncclSuccess && !(require(type == ncclUint8, "the double moves only ncclUint8") &&
                                 join_group(function, {kind, peer, bytes, {}}, handle, stream))) {
    result = ncclInvalidArgument;
  }
  if (result != ncclSuccess) {
    open_group().error = result;
  }
  const ncclResult_t closed = ncclGroupEnd();
  return result == ncclSuccess ? closed : result;
}

ncclResult_t end(const char* function, ncclComm_t handle, bool orderly) {
  const std::optional<int> fault = enter_on_gpu(function);
  Claim claimed = claim(function, handle);
  if (!claimed.comm ||
      !require(open_group().depth == 0, function, " was called in an open group") ||
      (orderly && !(claimed.comm->require_ready(function) &&
                    require(claimed.comm->finalized, function, " needs ncclCommFinalize first")))) {
    return ncclInvalidArgument;
  }
  claimed.lock.unlock();
  {
    const std::scoped_lock lock(registry().mutex);
    registry().live.erase(handle);
  }
  claimed.comm.reset();
  return static_cast<ncclResult_t>(fault.value_or(ncclSuccess));
}

void for_each_communicator(auto action) {
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [handle, comm] : registry().live) {
    action(*comm);
  }
}

}  // namespace

void inject_async_error(ncclResult_t code) {
  for_each_communicator([code](Communicator& comm) { comm.fail(code); });
}

void drop_connections() {
  for_each_communicator([](Communicator& comm) { comm.drop(); });
}

ncclConfig_t last_config() {
  const std::scoped_lock lock(registry().mutex);
  return registry().last_config;
}

void settle_nccl() {
  last_warning() = "";
  require(registry().open_groups.exchange(0) == 0, "a group was left open");
  open_group().claimed.lock = {};
  open_group() = {};
  inject_async_error(ncclInternalError);
  std::unique_lock lock(registry().mutex);
  const auto left = std::exchange(registry().live, {});
  lock.unlock();
  require(left.empty(), "a communicator was neither destroyed nor aborted");
}

}  // namespace weightcast::test::gpu_double

namespace gpu = weightcast::test::gpu_double;
using gpu::require;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "an error of the double";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return gpu::last_warning(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  weightcast::text(gpu::kIdPrefix, getpid(), '-', std::random_device()())
      .copy(id->internal, sizeof id->internal - 1);
  return static_cast<ncclResult_t>(gpu::enter(__func__).value_or(ncclSuccess));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *handle = nullptr;
  if (const auto fault = gpu::enter_on_gpu(__func__)) {
    return static_cast<ncclResult_t>(*fault);
  }
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  const bool blocking = forced != nullptr ? std::string_view(forced) != "0" : config->blocking != 0;
  const std::string name(id.internal, std::ranges::find(id.internal, '\0'));
  const std::scoped_lock lock(gpu::registry().mutex);
  if (!require(!blocking, "a blocking communicator cannot be aborted safely") ||
      !require(name.starts_with(gpu::kIdPrefix), "an id did not come from ncclGetUniqueId") ||
      !require(gpu::registry().used_ids.insert(name).second, "an id was used twice")) {
    return ncclInvalidArgument;
  }
  gpu::registry().last_config = *config;
  auto comm = std::make_shared<gpu::Communicator>(name, rank, size);
  *handle = reinterpret_cast<ncclComm_t>(comm.get());
  gpu::registry().live[*handle] = std::move(comm);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  if (const auto fault = gpu::enter(__func__)) {
    *state = ncclSuccess;  // This catches a caller that checks only the state.
    return static_cast<ncclResult_t>(*fault);
  }
  const gpu::Claim claimed = gpu::claim(__func__, handle);
  if (!claimed.comm) {
    return ncclInvalidArgument;
  }
  *state = claimed.comm->poll();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  if (gpu::open_group().depth++ == 0) {
    ++gpu::registry().open_groups;
  }
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!require(gpu::open_group().depth > 0, "ncclGroupEnd has no ncclGroupStart on this thread")) {
    return ncclInvalidUsage;
  }
  if (--gpu::open_group().depth > 0) {
    return ncclSuccess;
  }
  --gpu::registry().open_groups;
  gpu::Group group = std::exchange(gpu::open_group(), {});
  const auto error = static_cast<ncclResult_t>(gpu::enter(__func__).value_or(group.error));
  if (group.operations.empty()) {
    return error;
  }
  if (error != ncclSuccess) {
    group.claimed.comm->fail(error);
    return error;
  }
  require(!group.claimed.comm->revoked, "a group was launched on a revoked communicator");
  group.claimed.comm->launch(std::move(group.operations), gpu::Stream::find(group.stream));
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return gpu::add(__func__, gpu::Kind::send, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return gpu::add(__func__, gpu::Kind::receive, data, count, type, peer, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  require(from == to, "the double broadcasts only in place");
  return gpu::add(__func__, gpu::Kind::broadcast, to, count, type, root, comm, stream);
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  const std::optional<int> fault = gpu::enter_on_gpu(__func__);
  const gpu::Claim claimed = gpu::claim(__func__, handle);
  if (!claimed.comm || !claimed.comm->require_ready(__func__) ||
      !require(!claimed.comm->finalized, "ncclCommFinalize was called twice")) {
    return ncclInvalidArgument;
  }
  claimed.comm->finalize(fault.has_value());
  return static_cast<ncclResult_t>(fault.value_or(ncclInProgress));
}

// Unlike an abort, this frees nothing, so another thread may be inside NCCL.
ncclResult_t ncclCommRevoke(ncclComm_t handle, int /*flags*/) {
  gpu::enter_on_gpu(__func__);
  const std::scoped_lock lock(gpu::registry().mutex);
  const auto found = gpu::registry().live.find(handle);
  if (!require(found != gpu::registry().live.end(), __func__, " got a communicator that is gone")) {
    return ncclInvalidArgument;
  }
  found->second->revoked = true;
  found->second->fail(ncclInternalError);
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return gpu::end(__func__, comm, true); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return gpu::end(__func__, comm, false); }

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
