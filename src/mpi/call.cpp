#include "mpi/call.hpp"

#include <mpi.h>

#include <array>

#include "base/failure.hpp"
#include "base/text.hpp"

namespace weightcast::control {

std::unique_lock<std::mutex> lock_mpi() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

void check_mpi(int code, std::string_view doing) {
  if (code == MPI_SUCCESS) {
    return;
  }
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(code, reason.data(), &length);
  throw Failure(text("MPI failed while ", doing, ": ", reason.data()));
}

}  // namespace weightcast::control
