// Asks NVML how a GPU is connected.
#pragma once

#include <string>

namespace weightcast::device {

/// How many NVLinks join the GPU at that PCI address, such as `0000:1b:00.0`, to an NVSwitch.
/// It is 0 on a machine whose driver has no NVML.
[[nodiscard]] int count_switch_links(const std::string& pci_address);

}  // namespace weightcast::device
