#include "mpi/faults.hpp"

#if __has_include(<mpi-ext.h>) && defined(OPEN_MPI)
#include <mpi-ext.h>
#endif

#include <csignal>
#include <numeric>

#include "mpi/call.hpp"

namespace weightcast::control {

#ifdef OMPI_HAVE_MPIX_COMM_ACK_FAILED

// A build against Open MPI 5 also runs on Open MPI 4, which has no fault tolerance.
#pragma weak MPIX_Comm_ack_failed
#pragma weak MPIX_Comm_get_failed

namespace {

bool has_fault_tolerance() { return &MPIX_Comm_ack_failed != nullptr; }

}  // namespace

bool is_death(int code) {
  int kind = MPI_SUCCESS;
  MPI_Error_class(code, &kind);
  return has_fault_tolerance() &&
         (kind == MPIX_ERR_PROC_FAILED || kind == MPIX_ERR_PROC_FAILED_PENDING);
}

std::size_t acknowledge_deaths(MPI_Comm comm) {
  if (!has_fault_tolerance()) {
    return 0;
  }
  int size = 0;
  int deaths = 0;
  MPI_Comm_size(comm, &size);
  check_mpi(MPIX_Comm_ack_failed(comm, size, &deaths), "acknowledging dead ranks");
  return static_cast<std::size_t>(deaths);
}

std::vector<int> dead_ranks(MPI_Comm comm) {
  if (!has_fault_tolerance()) {
    return {};
  }
  MPI_Group dead = MPI_GROUP_NULL;
  MPI_Group all = MPI_GROUP_NULL;
  check_mpi(MPIX_Comm_get_failed(comm, &dead), "asking for dead ranks");
  MPI_Comm_group(comm, &all);
  int deaths = 0;
  MPI_Group_size(dead, &deaths);
  std::vector<int> places(deaths);
  std::iota(places.begin(), places.end(), 0);
  std::vector<int> ranks(deaths);
  MPI_Group_translate_ranks(dead, deaths, places.data(), all, ranks.data());
  MPI_Group_free(&dead);
  MPI_Group_free(&all);
  return ranks;
}

void survive_broken_pipes() {
  if (!has_fault_tolerance()) {
    return;
  }
  const int* tolerant = nullptr;
  int found = 0;
  check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPIX_FT, static_cast<void*>(&tolerant), &found),
            "asking whether the job outlives a rank");
  struct sigaction action = {};
  sigaction(SIGPIPE, nullptr, &action);
  if (found != 0 && *tolerant != 0 && action.sa_handler == SIG_DFL) {
    action.sa_handler = [](int /*signal*/) {
    };  // programs that this one starts would inherit SIG_IGN
    action.sa_flags = SA_RESTART;
    sigaction(SIGPIPE, &action, nullptr);
  }
}

#else

bool is_death(int /*code*/) { return false; }
std::size_t acknowledge_deaths(MPI_Comm /*comm*/) { return 0; }
std::vector<int> dead_ranks(MPI_Comm /*comm*/) { return {}; }
void survive_broken_pipes() {}

#endif

}  // namespace weightcast::control
