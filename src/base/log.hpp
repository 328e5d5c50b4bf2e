// The library's log, on standard error. SPDLOG_LEVEL sets how much is shown.
#pragma once

#include <string_view>

// spdlog stays behind these functions: some LibTorch builds bundle a clashing copy of {fmt}.
namespace weightcast::log {

void debug(std::string_view message) noexcept;
void warn(std::string_view message) noexcept;

}  // namespace weightcast::log
