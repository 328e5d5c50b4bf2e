#include <cstdlib>
#include <exception>

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "weightcast/error.hpp"

int main(int argc, char** argv) {
  namespace cli = weightcast::cli;
  try {
    const cli::Arguments arguments = cli::parse_arguments(argc, argv);
    const auto check_arguments = [&] {
      if (arguments.error) {
        throw weightcast::UsageError(*arguments.error);
      }
    };
    switch (arguments.command) {
      case cli::Command::sync:
        return cli::Job::run(arguments.request.options.timeout, [&](cli::Job& job) {
          job.together(check_arguments);
          cli::sync(job, arguments.request);
        });
      case cli::Command::plan:
        check_arguments();
        cli::plan(arguments.request);
        break;
      case cli::Command::none:
        break;
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    cli::print_error(error.what());
    return EXIT_FAILURE;
  }
}
