#include "cli/run.hpp"

#include <unistd.h>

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

/// The servers' clients are in the Python package, so this process becomes the package's command.
[[noreturn]] void push_in_python(int argc, const char* const* argv) {
  std::vector<const char*> words{"python3", "-P", "-m", "weightcast"};
  words.insert(words.end(), argv + 1, argv + argc);
  words.push_back(nullptr);
  ::execvp(words[0], const_cast<char* const*>(words.data()));
  throw UsageError(text("push needs weightcast's Python package, and cannot run python3: ",
                        std::generic_category().message(errno)));
}

}  // namespace

int run(int argc, const char* const* argv) {
  try {
    if (argc > 1 && std::string_view(argv[1]) == "push") {
      push_in_python(argc, argv);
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
      case Command::none:
        break;
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    print_error(error.what());
    return EXIT_FAILURE;
  }
}

}  // namespace weightcast::cli
