#include "base/log.hpp"

#include <spdlog/cfg/env.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "base/printable.hpp"

namespace weightcast::log {
namespace {

spdlog::logger& logger() {
  static const auto instance = [] {
    spdlog::cfg::load_env_levels();
    return spdlog::stderr_color_mt("weightcast");
  }();
  return *instance;
}

}  // namespace

void debug(std::string_view message) { logger().debug(printable(message)); }
void warn(std::string_view message) { logger().warn(printable(message)); }

}  // namespace weightcast::log
