// Stands in for the driver's NVML. The GPU on bus 1b has 12 links to an NVSwitch, and the one on
// bus 1c has 12 to another GPU.
#include <string_view>

namespace {

constexpr int kNotFound = 6;
constexpr int kNotSupported = 3;
int users = 0;
int to_switch = 2;
int to_gpu = 0;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are NVML's
extern "C" {

int nvmlInit_v2() { return ++users, 0; }
int nvmlShutdown() { return --users, 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** gpu) {
  const std::string_view bus = address;
  *gpu = bus == "0000:1b:00.0" ? &to_switch : &to_gpu;
  return users == 1 && (bus == "0000:1b:00.0" || bus == "0000:1c:00.0") ? 0 : kNotFound;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void* gpu, unsigned link, int* type) {
  *type = *static_cast<const int*>(gpu);
  return link < 12 ? 0 : kNotSupported;
}
}
// NOLINTEND(readability-identifier-naming)
