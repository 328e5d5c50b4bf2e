#pragma once

#include <mpi.h>

#include "support/ranks.hpp"
#include "weightcast/store.hpp"

namespace weightcast::test {

/// A store that rank 0 hosts for as long as the job runs. All ranks make their first call together.
[[nodiscard]] inline const Store& shared_store() {
  static const Store store = [] {
    HostedStore hosted = rank() == 0 ? host_store() : HostedStore();
    MPI_Bcast(&hosted.port, 1, MPI_UINT16_T, 0, MPI_COMM_WORLD);
    return rank() == 0 ? hosted.store : connect_store("127.0.0.1", hosted.port);
  }();
  return store;
}

}  // namespace weightcast::test
