#include "transport/ucx_context.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::transport {
namespace {

/// Each applies unless the user has set UCX_<name>.
constexpr auto kUcxDefaults = std::to_array<std::pair<const char*, const char*>>({
    // UCX's TCP listens on every interface, and writes to any address in the process that a packet
    // names. Its System V transport wrongly assumes that it can reach a peer in another PID
    // namespace.
    {"TLS", "^tcp,sysv"},
    // Endpoints must survive a peer's death, and UCX otherwise gives those no shared memory.
    {"MM_ERROR_HANDLING", "y"},
    // The ring is registered explicitly. A cache would depend on hooks that see every `munmap` and
    // `cudaFree`, and a free that they miss leaves a registration of the wrong memory.
    {"RCACHE_ENABLE", "n"},
});

/// UCP has no query for its devices, but prints a line for each that ends in `transport/device`.
std::vector<std::string> list_ucx_devices(ucp_context_h context) {
  char* printed = nullptr;
  std::size_t length = 0;
  FILE* stream = open_memstream(&printed, &length);
  if (stream == nullptr) {
    throw AllocationFailure("there is no memory for the list of UCX's devices");
  }
  ucx().ucp_context_print_info(context, stream);
  std::fclose(stream);
  const std::unique_ptr<char, decltype(&std::free)> owner(printed, &std::free);

  std::vector<std::string> devices;
  std::istringstream lines(printed);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") != std::string::npos) {
      devices.push_back(line.substr(line.rfind(' ') + 1));
    }
  }
  return devices;
}

}  // namespace

UcxContext& UcxContext::get() {
  static auto* const context = new UcxContext();
  return *context;
}

UcxContext::UcxContext() {
  const UcxLogScope logging(log::warn);
  ucp_config_t* config = nullptr;
  check_ucx(ucx().ucp_config_read(nullptr, nullptr, &config), "reading its settings");
  for (const auto& [name, value] : kUcxDefaults) {
    if (std::getenv(text("UCX_", name).c_str()) == nullptr) {
      ucx().ucp_config_modify(config, name, value);  // a release without that setting refuses it
    }
  }
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_TAG;
  params.mt_workers_shared = 1;
  const ucs_status_t status =
      ucx().ucp_init_version(kUcxMajor, kUcxLeastMinor, &params, config, &context_);
  ucx().ucp_config_release(config);
  check_ucx(status, "opening its devices");
}

Setup::Ucx UcxContext::describe() const {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  check_ucx(ucx().ucp_context_query(context_, &attributes), "listing its kinds of memory");
  const std::vector<std::string> devices = list_ucx_devices(context_);
  const auto has = [&](std::string_view transport) {
    return std::ranges::any_of(devices, [&](const auto& it) { return it.starts_with(transport); });
  };
  return {.version = ucx().ucp_get_version_string(),
          .devices = devices,
          .has_rdma = has("rc_verbs/") || has("rc_mlx5/") || has("dc_mlx5/"),
          .has_cuda = (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0,
          .has_cuda_ipc = has("cuda_ipc/")};
}

std::shared_ptr<void> UcxContext::register_memory(std::span<std::byte> memory) {
  if (memory.empty()) {
    return nullptr;
  }
  const UcxLogScope logging(log::warn);
  // UCX finds out what kind of memory this is, and on which GPU, and so which NICs are nearest.
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = memory.data();
  params.length = memory.size();
  ucp_mem_h handle = nullptr;
  check_ucx(ucx().ucp_mem_map(context_, &params, &handle),
            text("registering ", memory.size(), " bytes, which `ulimit -l` must allow"));
  std::shared_ptr<void> registration(handle, [this, first = memory.data()](ucp_mem_h doomed) {
    std::unique_lock lock(mutex_);
    regions_.erase(first);
    lock.unlock();
    ucx().ucp_mem_unmap(context_, doomed);
  });
  const std::scoped_lock lock(mutex_);
  regions_[memory.data()] = {memory.data() + memory.size(), handle};
  return registration;
}

ucp_mem_h UcxContext::find_registration(std::span<const std::byte> bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto after = regions_.upper_bound(bytes.data());
  if (after == regions_.begin()) {
    return nullptr;
  }
  const Region& region = std::prev(after)->second;
  return std::less_equal()(bytes.data() + bytes.size(), region.end) ? region.handle : nullptr;
}

}  // namespace weightcast::transport
