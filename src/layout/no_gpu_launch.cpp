#include "base/failure.hpp"
#include "layout/gpu_launch.hpp"

namespace weightcast::layouts {

bool has_gpu_kernels() { return false; }

void launch_on(int /*gpu*/, const kernels::QuantiseLaunch& /*kernel*/) {
  throw Failure("weightcast was built without CUDA, and so has no quantising kernel");
}

}  // namespace weightcast::layouts
