#include "cli/commands.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {

int run_as_rank(const Arguments& arguments) {
  arguments.check();
  throw UsageError(
      "sync and doctor run under mpirun, and this weightcast was built without MPI; install Open "
      "MPI with its headers, and build again with WEIGHTCAST_MPI=ON");
}

}  // namespace weightcast::cli
