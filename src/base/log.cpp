#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <optional>
#include <sstream>

#include "base/printable.hpp"

namespace weightcast::log {
namespace {

using Level = spdlog::level::level_enum;

/// Reads a setting such as `warn,weightcast=debug`. spdlog's own reader would apply it to all of
/// the host program's loggers.
Level level_in(std::string setting) {
  std::erase(setting, ' ');
  std::ranges::transform(setting, setting.begin(),
                         [](unsigned char it) { return std::tolower(it); });
  Level general = spdlog::level::info;
  std::optional<Level> own;
  std::istringstream entries(setting);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const bool is_own = entry.starts_with("weightcast=");
    const std::string name = is_own ? entry.substr(entry.find('=') + 1) : entry;
    // spdlog takes a name that it does not know for "off".
    if (const Level level = spdlog::level::from_str(name);
        level != spdlog::level::off || name == "off") {
      (is_own ? own.emplace() : general) = level;
    }
  }
  return own.value_or(general);
}

/// It stays out of spdlog's registry, which is the host program's. It is never destroyed, since
/// threads and exit hooks may log while the process ends.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto made = std::make_unique<spdlog::logger>(
        "weightcast", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    const char* setting = std::getenv("SPDLOG_LEVEL");
    made->set_level(level_in(setting != nullptr ? setting : ""));
    return made.release();
  }();
  return *instance;
}

void write(Level level, std::string_view message) noexcept {
  try {
    logger().log(level, printable(message));
  } catch (const std::exception&) {
    // There is no memory for the line, and nowhere else to say so.
  }
}

}  // namespace

void debug(std::string_view message) noexcept { write(spdlog::level::debug, message); }
void warn(std::string_view message) noexcept { write(spdlog::level::warn, message); }

}  // namespace weightcast::log
