#include "transport/ucx_library.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"

namespace weightcast::transport {
namespace {

std::atomic<bool>& ucx_unloading() {
  static std::atomic<bool> flag = false;
  return flag;
}

UcxLogScope::Sink& ucx_log_sink() {
  thread_local UcxLogScope::Sink sink = nullptr;
  return sink;
}

ucs_log_func_rc_t on_ucx_message(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                 ucs_log_level_t level, const ucs_log_component_config_t* /*part*/,
                                 const char* format, va_list arguments) {
  if (ucx_log_sink() == nullptr || (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN)) {
    return UCS_LOG_FUNC_RC_CONTINUE;
  }
  std::array<char, 1024> message{};
  std::vsnprintf(message.data(), message.size(), format, arguments);
  ucx_log_sink()(text("UCX: ", message.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

template <typename Function>
void find_ucx_function(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function == nullptr) {
    throw Failure(
        text("its UCX lacks ", name, ", and so is older than ", kUcxMajor, '.', kUcxLeastMinor));
  }
}

/// Loading UCX installs handlers for SIGHUP and the crash signals, and replaces the thread's signal
/// stack. This restores them, unless other code loaded UCX first or the user asked for its
/// handlers.
void* open_ucx() {
  const bool keeps_signals = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD) != nullptr ||
                             std::getenv("UCX_HANDLE_ERRORS") != nullptr ||
                             std::getenv("UCX_DEBUG_SIGNO") != nullptr;
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    throw Failure(text("UCX could not be loaded (", dlerror(), ")"));
  }
  if (!keeps_signals) {
    void (*give_back_signals)() = nullptr;
    find_ucx_function(handle, "ucs_debug_disable_signals", give_back_signals);
    give_back_signals();
    sigaltstack(&stack, nullptr);
  }
  return handle;
}

UcxLibrary load_ucx() {
  void* handle = open_ucx();
  UcxLibrary library;
#define WEIGHTCAST_FIND(name) find_ucx_function(handle, #name, library.name);
  WEIGHTCAST_UCX_FUNCTIONS(WEIGHTCAST_FIND)
#undef WEIGHTCAST_FIND
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  library.ucp_get_version(&major, &minor, &patch);
  if (major != kUcxMajor || minor < kUcxLeastMinor) {
    throw Failure(text("its UCX is ", library.ucp_get_version_string(), ", and weightcast needs ",
                       kUcxMajor, '.', kUcxLeastMinor, " or a later ", kUcxMajor, ".x"));
  }
  library.ucs_log_push_handler(on_ucx_message);
  std::atexit([] { ucx_unloading() = true; });
  return library;
}

}  // namespace

const UcxLibrary& ucx() {
  static const UcxLibrary library = load_ucx();
  return library;
}

bool is_ucx_unloading() { return ucx_unloading(); }

UcxLogScope::UcxLogScope(Sink sink) : previous_(std::exchange(ucx_log_sink(), sink)) {}
UcxLogScope::~UcxLogScope() { ucx_log_sink() = previous_; }

void check_ucx(ucs_status_t status, std::string_view doing) {
  if (status == UCS_OK) {
    return;
  }
  const std::string message =
      text("UCX failed while ", doing, ": ", ucx().ucs_status_string(status));
  switch (status) {
    case UCS_ERR_CONNECTION_RESET:
    case UCS_ERR_ENDPOINT_TIMEOUT:
    case UCS_ERR_NOT_CONNECTED:
      throw RemoteFailure(message);
    case UCS_ERR_NO_MEMORY:
      throw AllocationFailure(message);
    case UCS_ERR_UNREACHABLE:
      throw Failure(message + "; check UCX_NET_DEVICES and UCX_TLS, or name another transport");
    default:
      throw Failure(message);
  }
}

}  // namespace weightcast::transport
