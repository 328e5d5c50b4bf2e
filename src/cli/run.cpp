#include "cli/run.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <exception>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

bool is_command(std::string_view command, int argc, const char* const* argv) {
  return argc > 1 && argv[1] == command;
}

/// Whether the command talks to servers. `__main__.py` has the same rule: only a URL has a colon.
bool is_for_servers(int argc, const char* const* argv) {
  const auto has_colon = [](std::string_view word) {
    return word.find(':') != std::string_view::npos;
  };
  return is_command("push", argc, argv) ||
         (is_command("doctor", argc, argv) && std::any_of(argv + 2, argv + argc, has_colon));
}

/// The servers' clients are in the Python package, so this process becomes the package's command.
[[noreturn]] void run_in_python(int argc, const char* const* argv) {
  std::vector<const char*> words{"python3", "-P", "-m", "weightcast"};
  words.insert(words.end(), argv + 1, argv + argc);
  words.push_back(nullptr);
  ::execvp(words[0], const_cast<char* const*>(words.data()));
  throw UsageError(text(argv[1], " needs weightcast's Python package, and cannot run python3: ",
                        std::generic_category().message(errno)));
}

}  // namespace

int run(int argc, const char* const* argv) {
  try {
    if (is_for_servers(argc, argv)) {
      run_in_python(argc, argv);
    }
    const Arguments arguments = parse_arguments(argc, argv);
    switch (arguments.flags.command) {
      case Command::sync:
      case Command::doctor:
        return run_as_rank(arguments);
      case Command::plan:
        arguments.check();
        plan(arguments.flags);
        break;
      case Command::none:  // The parser has printed the help or the version.
        break;
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    print_error(error.what());
    return EXIT_FAILURE;
  }
}

}  // namespace weightcast::cli
