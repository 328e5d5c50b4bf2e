#include "cli/commands.hpp"
#include "cli/job.hpp"

namespace weightcast::cli {

int run_as_rank(const Arguments& arguments) {
  const Request& request = arguments.request;
  return Job::run(request.options.timeout, [&](Job& job) {
    job.together([&] { arguments.check(); });
    job.require_same(settings(request));
    request.command == Command::doctor ? doctor(job, request) : sync(job, request);
  });
}

}  // namespace weightcast::cli
