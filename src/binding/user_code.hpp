// Turns exceptions from the user's hooks and layouts into typed errors.
#pragma once

#include <c10/util/Exception.h>

#include <functional>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {

/// Runs a hook or a layout. Whatever it throws becomes a HookError that names the rank and `what`.
void run_user_code(int rank, const auto& action, const auto&... what) {
  const auto failure = [&](const char* reason) {
    return HookError(rank, text("rank ", rank, ": ", what..., " failed: ", reason));
  };
  try {
    action();
  } catch (const EngineError& error) {
    throw EngineError(rank, error.what());  // the rank that made the request is not to blame
  } catch (const c10::Error& error) {
    throw failure(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw failure(error.what());
  } catch (...) {
    throw failure("it threw something that is not a std::exception");
  }
}

/// Wraps the hook, if there is one, in `run_user_code`. `rank` must outlive the result.
[[nodiscard]] inline std::function<void()> as_user_code(const int& rank,
                                                        const std::function<void()>& hook,
                                                        const char* what) {
  return hook ? [&rank, hook, what] { run_user_code(rank, hook, what); } : std::function<void()>();
}

}  // namespace weightcast
