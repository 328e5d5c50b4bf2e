#include "benchmarks/gpu/broadcast_loop.hpp"

#include <mpi.h>
#include <nccl.h>

#include "benchmarks/gpu/ranks.hpp"
#include "benchmarks/gpu/weights.hpp"
#include "device/cuda_call.hpp"

namespace weightcast::benchmark {
namespace {

void check_nccl(ncclResult_t code, std::string_view call) {
  if (code != ncclSuccess && code != ncclInProgress) {
    throw std::runtime_error(text(call, " failed: ", ncclGetErrorString(code)));
  }
}

/// It has NCCL's default settings, except that it does not block, so that each wait has a deadline.
class Communicator {
 public:
  Communicator() {
    ncclUniqueId id{};
    if (own_rank() == 0) {
      check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    }
    meet();
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const ncclResult_t code = ncclCommInitRankConfig(&comm, kRanks, id, own_rank(), &config);
    comm_.reset(comm);
    finish(code, "ncclCommInitRankConfig");
  }

  void broadcast(const at::Tensor& tensor, cudaStream_t stream) const {
    void* data = tensor.data_ptr();
    finish(ncclBroadcast(data, data, tensor.nbytes(), ncclUint8, 0, comm_.get(), stream),
           "ncclBroadcast");
  }

 private:
  /// Waits until the call has been carried out, which for a broadcast means that it is enqueued.
  void finish(ncclResult_t code, std::string_view call) const {
    check_nccl(code, call);
    wait_until(call, [&] {
      ncclResult_t state = ncclInProgress;
      check_nccl(ncclCommGetAsyncError(comm_.get(), &state), call);
      check_nccl(state, call);
      return state == ncclSuccess;
    });
  }

  /// Aborting needs no peer, and stops any kernel that a failure has left running.
  std::unique_ptr<ncclComm, decltype(&ncclCommAbort)> comm_{nullptr, ncclCommAbort};
};

}  // namespace

Measurement time_broadcast_loop(const Bench& bench, std::int64_t bytes) {
  const int gpu = bench.gpu().value();
  const device::OnGpu on(gpu);
  const Weights weights(bench, bytes, Change::all);
  const Communicator communicator;
  return weights.time([&](Version /*version*/) {
    for (const at::Tensor& tensor : weights.tensors()) {
      communicator.broadcast(tensor, device::current_stream(gpu));
    }
  });
}

}  // namespace weightcast::benchmark
