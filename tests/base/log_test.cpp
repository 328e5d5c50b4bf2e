// Each test logs in a process of its own, because the log is set up only once.
#include "base/log.hpp"

#include <gmock/gmock.h>
#include <spdlog/sinks/null_sink.h>
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <future>
#include <stdexcept>
#include <vector>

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

constexpr std::chrono::seconds kLogDeadline{30};

/// Logs ten lines more than the queue holds, while the handler is stuck in the line before them.
[[noreturn]] void overflow_the_queue(bool frees_handler) {
  std::promise<void> entered;
  std::promise<void> freed;
  std::vector<std::string> seen;
  log::forward_to([&](const log::Line& line) {
    if (seen.empty()) {
      entered.set_value();
      freed.get_future().wait();
    }
    seen.push_back(line.message);
  });
  log::debug("first");
  entered.get_future().wait();
  for (std::size_t number = 0; number < log::kMaxQueuedLines + 10; ++number) {
    log::warn("line " + std::to_string(number));
  }
  if (!frees_handler) {
    log::flush(std::chrono::milliseconds(1));
    log::forward_to(nullptr);
    std::_Exit(0);
  }
  freed.set_value();
  log::flush(kLogDeadline);
  const bool is_right = seen.size() == log::kMaxQueuedLines + 2 && seen[1] == "line 0" &&
                        seen.back().starts_with("10 lines of weightcast's log were dropped");
  std::_Exit(is_right ? 0 : 1);
}

TEST(LogDeathTest, AStuckHandlerBlocksNobodyAndIsToldHowManyLinesItMissed) {
  EXPECT_EXIT(overflow_the_queue(true), ExitedWithCode(0), testing::Eq(""));
}

TEST(LogDeathTest, RemovingAStuckHandlerSendsTheQueueToStandardError) {
  EXPECT_EXIT(overflow_the_queue(false), ExitedWithCode(0),
              AllOf(HasSubstr("[warning] line 0"), HasSubstr("[warning] 10 lines")));
}

[[noreturn]] void log_to_a_handler_that_throws() {
  log::forward_to([](const log::Line&) { throw std::runtime_error("broken"); });
  log::warn("trouble");
  log::flush(kLogDeadline);
  std::_Exit(0);
}

TEST(LogDeathTest, ALineThatTheHandlerRefusesGoesToStandardError) {
  EXPECT_EXIT(log_to_a_handler_that_throws(), ExitedWithCode(0), HasSubstr("[warning] trouble"));
}

}  // namespace
}  // namespace weightcast
