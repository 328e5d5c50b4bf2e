// The CUDA runtime's functions that only the benchmark uses.
#include <cuda_runtime_api.h>

#include "support/gpu_double/state.hpp"
#include "support/gpu_double/stream.hpp"

namespace gpu = weightcast::test::gpu_double;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const std::optional<int> fault = gpu::enter_on_gpu(__func__);
  if (!fault) {
    gpu::Stream::find(stream)->submit([=] { function(argument); });
  }
  return static_cast<cudaError_t>(fault.value_or(cudaSuccess));
}

// The double has no speed, so any two events that are done are a millisecond apart.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1;
  const cudaError_t code = cudaEventQuery(start);
  return code == cudaSuccess ? cudaEventQuery(end) : code;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
