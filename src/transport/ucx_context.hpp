// The library's own UCX context, which holds the devices and the registered memory. Its settings
// affect no other context of the process, such as Open MPI's or NIXL's.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "transport/ucx_library.hpp"
#include "weightcast/setup.hpp"

namespace weightcast::transport {

/// Any thread may call it.
class UcxContext {
 public:
  /// Opening RDMA devices is slow, so the first call makes a context that lasts as long as the
  /// process. Throws a Failure if UCX cannot start.
  [[nodiscard]] static UcxContext& get();

  [[nodiscard]] ucp_context_h handle() const { return context_; }
  [[nodiscard]] Setup::Ucx describe() const;

  /// As `Connector::register_memory`.
  [[nodiscard]] std::shared_ptr<void> register_memory(std::span<std::byte> memory);
  /// The registration that covers these bytes, or null.
  [[nodiscard]] ucp_mem_h find_registration(std::span<const std::byte> bytes) const;

 private:
  struct Region {
    const std::byte* end;
    ucp_mem_h handle;
  };

  UcxContext();

  ucp_context_h context_ = nullptr;
  mutable std::mutex mutex_;
  std::map<const std::byte*, Region> regions_;  // by their first byte
};

}  // namespace weightcast::transport
