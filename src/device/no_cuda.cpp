#include "base/text.hpp"
#include "device/cuda.hpp"
#include "weightcast/error.hpp"

namespace weightcast::device {

std::shared_ptr<Device> open_cuda(int gpu) {
  throw UsageError(text("cannot use GPU ", gpu,
                        ": weightcast was built without CUDA; rebuild with -DWEIGHTCAST_CUDA=ON"));
}

std::string driver_version() { return {}; }
std::vector<Setup::Gpu> list_gpus() { return {}; }

}  // namespace weightcast::device
