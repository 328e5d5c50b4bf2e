// The part of the Python package that links MPI. The extension loads it when a job first asks for
// MPI, so that the package can be imported on hosts that have none.
#pragma once

#include <optional>
#include <string>

#include "cli/flags.hpp"
#include "weightcast/world.hpp"

namespace weightcast::python {

struct MpiPlugin {
  /// The version of the MPI that the plug-in is linked to, or nothing if it is not initialised.
  std::optional<std::string> (*running_mpi)();
  /// Takes the Fortran handle of a communicator, which is an integer in every MPI.
  World (*mpi_world)(int handle);
  int (*run_as_rank)(const cli::Arguments& arguments);
};

extern "C" const MpiPlugin kWeightcastMpiPlugin;

}  // namespace weightcast::python
