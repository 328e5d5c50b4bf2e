// UCX's functions, from a library that is loaded on demand. Loading it hooks the process's memory
// calls, so a process that never uses UCX does not load it, and need not have it.
#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <string_view>

namespace weightcast::transport {

/// The oldest UCX whose API has all that this transport uses is 1.13.
inline constexpr unsigned kUcxMajor = 1;
inline constexpr unsigned kUcxLeastMinor = 13;

#define WEIGHTCAST_UCX_FUNCTIONS(X) \
  X(ucp_config_modify)              \
  X(ucp_config_read)                \
  X(ucp_config_release)             \
  X(ucp_context_print_info)         \
  X(ucp_context_query)              \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_get_version)                \
  X(ucp_get_version_string)         \
  X(ucp_init_version)               \
  X(ucp_mem_map)                    \
  X(ucp_mem_unmap)                  \
  X(ucp_request_cancel)             \
  X(ucp_request_check_status)       \
  X(ucp_request_free)               \
  X(ucp_tag_recv_nbx)               \
  X(ucp_tag_recv_request_test)      \
  X(ucp_tag_send_nbx)               \
  X(ucp_tag_send_sync_nbx)          \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_flush_nbx)           \
  X(ucp_worker_progress)            \
  X(ucp_worker_query)               \
  X(ucp_worker_release_address)     \
  X(ucs_log_push_handler)           \
  X(ucs_status_string)

struct UcxLibrary {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name of a member
#define WEIGHTCAST_DECLARE(name) decltype(&::name) name = nullptr;
  WEIGHTCAST_UCX_FUNCTIONS(WEIGHTCAST_DECLARE)
#undef WEIGHTCAST_DECLARE
};

/// Throws a Failure if UCX is missing or too old. It is never unloaded.
[[nodiscard]] const UcxLibrary& ucx();

/// Whether `exit` has begun, and so will soon destroy UCX's global state.
[[nodiscard]] bool is_ucx_unloading();

/// While it lives, UCX's warnings and errors on this thread go to `sink`, and not to the program's
/// standard output.
class UcxLogScope {
 public:
  using Sink = void (*)(std::string_view);

  explicit UcxLogScope(Sink sink);
  UcxLogScope(const UcxLogScope&) = delete;
  UcxLogScope& operator=(const UcxLogScope&) = delete;
  ~UcxLogScope();

 private:
  Sink previous_;
};

/// Throws a Failure, in UCX's own words, unless `status` is `UCS_OK`.
void check_ucx(ucs_status_t status, std::string_view doing);

}  // namespace weightcast::transport
