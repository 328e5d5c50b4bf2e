#include "weightcast/setup.hpp"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include "base/failure.hpp"
#include "device/cuda.hpp"
#include "transport/nccl.hpp"
#include "transport/ucx.hpp"

namespace weightcast {

Setup describe_setup() {
  return outside_update(-1, "could not describe this process", []() -> Setup {
    return {.weightcast = WEIGHTCAST_VERSION,
            .torch = TORCH_VERSION,
            .torch_has_cuda = c10::impl::hasDeviceGuardImpl(c10::kCUDA),
            .nccl = transport::nccl_version(),
            .driver = device::driver_version(),
            .gpus = device::list_gpus(),
            .ucx = transport::describe_ucx()};
  });
}

}  // namespace weightcast
