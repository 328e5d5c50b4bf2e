#include "python/mpi_plugin.hpp"

#include <array>

#include "cli/commands.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::python {
namespace {

std::optional<std::string> running_mpi() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  return initialized != 0 ? std::optional<std::string>(version.data()) : std::nullopt;
}

World world_of(int handle) { return mpi_world(MPI_Comm_f2c(handle)); }

}  // namespace

const MpiPlugin kWeightcastMpiPlugin = {running_mpi, world_of, cli::run_as_rank};

}  // namespace weightcast::python
