#include "benchmarks/gpu/ranks.hpp"

#include <mpi.h>

#include <array>

#include "base/backoff.hpp"

namespace weightcast::benchmark {
namespace {

struct Note {
  double value = 0;
  std::array<char, 1000> failure{};
};

/// Both ranks have heard of a failure, so neither tells the other again.
struct SharedFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// It waits without using a core, which the other rank may be timing.
double exchange(double value, const std::string& failure) {
  std::array<Note, kRanks> notes;
  Note& own = notes.at(own_rank());
  own.value = value;
  failure.copy(own.failure.data(), own.failure.size() - 1);
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, notes.data(), sizeof(Note), MPI_BYTE,
                 MPI_COMM_WORLD, &request);
  const Backoff backoff(std::chrono::microseconds(100));
  int done = 0;
  while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0) {
    backoff.pause();
  }

  std::string reasons;
  for (const Note& note : notes) {
    if (note.failure.front() != '\0') {
      reasons += text(reasons.empty() ? "" : "; ", note.failure.data());
    }
    value = std::max(value, note.value);
  }
  if (!reasons.empty()) {
    throw SharedFailure(reasons);
  }
  return value;
}

/// Runs `work`, and gives what the other rank has yet to hear of its failure.
std::string failure_of(const Work& work) {
  try {
    work();
    return {};
  } catch (const SharedFailure&) {
    throw;
  } catch (const c10::Error& error) {
    return text("on rank ", own_rank(), ", ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    return text("on rank ", own_rank(), ", ", error.what());
  }
}

}  // namespace

int own_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

std::optional<std::string> attempt(const Work& work) {
  try {
    exchange(0, failure_of(work));
    return std::nullopt;
  } catch (const SharedFailure& failure) {
    return failure.what();
  }
}

double meet(double value) { return exchange(value, {}); }

}  // namespace weightcast::benchmark
