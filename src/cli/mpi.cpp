#include "cli/commands.hpp"
#include "cli/mpi_job.hpp"

namespace weightcast::cli {

int run_as_rank(const Arguments& arguments) {
  const Flags& flags = arguments.flags;
  return MpiJob::run(flags.options, [&](MpiJob& job) {
    job.together([&] { arguments.check(); });
    job.require_same(settings(flags));
    flags.command == Command::doctor ? doctor(job, flags) : sync(job, flags);
  });
}

}  // namespace weightcast::cli
