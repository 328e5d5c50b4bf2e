// Each test logs in a process of its own, because the log is set up only once.
#include "base/log.hpp"

#include <gmock/gmock.h>
#include <spdlog/sinks/null_sink.h>
#include <spdlog/spdlog.h>

#include <cstdlib>

namespace weightcast {
namespace {

using testing::ExitedWithCode;
using testing::HasSubstr;

[[noreturn]] void log_at(const char* setting) {
  setenv("SPDLOG_LEVEL", setting, 1);
  const auto hosts = spdlog::null_logger_mt("weightcast");
  spdlog::set_level(spdlog::level::critical);
  log::debug("detail");
  log::warn("trouble");
  const bool is_untouched = spdlog::get("weightcast") == hosts &&
                            hosts->level() == spdlog::level::critical &&
                            spdlog::get_level() == spdlog::level::critical;
  std::_Exit(is_untouched ? 0 : 1);
}

TEST(LogDeathTest, TheHostKeepsItsLevelsAndALoggerOfTheSameName) {
  EXPECT_EXIT(log_at("debug"), ExitedWithCode(0), HasSubstr("[weightcast] [debug] detail"));
}

TEST(LogDeathTest, TheLevelFollowsSpdlogsSpelling) {
  const testing::Matcher<const std::string&> warns =
      AllOf(HasSubstr("trouble"), Not(HasSubstr("detail")));
  for (const char* setting : {"", "nonsense", "other=debug", "weightcast=warn,debug"}) {
    EXPECT_EXIT(log_at(setting), ExitedWithCode(0), warns) << setting;
  }
  EXPECT_EXIT(log_at("off, weightcast = DEBUG"), ExitedWithCode(0), HasSubstr("detail"));
  EXPECT_EXIT(log_at("off"), ExitedWithCode(0), testing::Eq(""));
}

[[noreturn]] void log_at_exit() {
  std::atexit([] { log::warn("last"); });
  log::warn("first");
  std::exit(0);
}

TEST(LogDeathTest, AnExitHookThatIsOlderThanTheLogCanUseIt) {
  EXPECT_EXIT(log_at_exit(), ExitedWithCode(0), HasSubstr("[weightcast] [warning] last"));
}

}  // namespace
}  // namespace weightcast
