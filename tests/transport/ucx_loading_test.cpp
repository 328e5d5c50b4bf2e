// This program links neither MPI nor UCX, since Open MPI's library would load UCX before `main`.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <vector>

#include "transport/ucx_library.hpp"

namespace weightcast::transport {
namespace {

void on_signal(int /*number*/) {}

TEST(UcxLoading, LeavesSignalHandlersAndTheirStackAlone) {
  ASSERT_EQ(dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  constexpr std::array kSignals = {SIGHUP, SIGINT, SIGALRM, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  for (const int number : kSignals) {
    std::signal(number, on_signal);
  }
  static std::vector<char> memory(std::size_t{1} << 20U);
  const stack_t own{.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
  ASSERT_EQ(sigaltstack(&own, nullptr), 0);

  // UCX reads its settings from this folder too. Upstream's default is to handle crashes.
  setenv("UCX_CONFIG_DIR", HANDLE_CRASHES_DIR, 1);
  EXPECT_STRNE(ucx().ucp_get_version_string(), "");

  for (const int number : kSignals) {
    EXPECT_EQ(std::signal(number, SIG_DFL), &on_signal) << "signal " << number;
  }
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  EXPECT_EQ(stack.ss_sp, memory.data());
}

}  // namespace
}  // namespace weightcast::transport
