#include "cli/run.hpp"

#include <cstdlib>
#include <exception>

#include "cli/commands.hpp"
#include "cli/output.hpp"

namespace weightcast::cli {

int run(int argc, const char* const* argv) {
  try {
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
