// NVML comes with the driver, and its header is not in every toolkit. So it is loaded at run time,
// as NCCL and torch load it, and the few declarations that are needed stand here.
#include "device/nvlink.hpp"

#include <dlfcn.h>

namespace weightcast::device {
namespace {

constexpr int kNvmlSuccess = 0;
constexpr int kNvmlSwitch = 2;         // NVML_NVLINK_DEVICE_TYPE_SWITCH
constexpr unsigned kMostNvLinks = 18;  // NVML_NVLINK_MAX_LINKS

/// Says whether NVML has that function, and it succeeds.
template <typename... Argument>
bool call_nvml(const char* name, Argument... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* const function = library == nullptr ? nullptr : dlsym(library, name);
  return function != nullptr &&
         reinterpret_cast<int (*)(Argument...)>(function)(arguments...) == kNvmlSuccess;
}

}  // namespace

int count_switch_links(const std::string& pci_address) {
  if (!call_nvml("nvmlInit_v2")) {
    return 0;
  }
  int links = 0;
  void* gpu = nullptr;
  if (call_nvml("nvmlDeviceGetHandleByPciBusId_v2", pci_address.c_str(), &gpu)) {
    for (unsigned link = 0; link < kMostNvLinks; ++link) {
      int remote = 0;  // a link that is absent or down gives an error
      const bool is_up = call_nvml("nvmlDeviceGetNvLinkRemoteDeviceType", gpu, link, &remote);
      links += is_up && remote == kNvmlSwitch ? 1 : 0;
    }
  }
  call_nvml("nvmlShutdown");  // NVML counts its users
  return links;
}

}  // namespace weightcast::device
