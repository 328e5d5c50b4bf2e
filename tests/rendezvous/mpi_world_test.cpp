// Communicators from which no World can be made.
#include <gtest/gtest.h>

#include <tuple>

#include "base/throws.hpp"
#include "weightcast/error.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::test {
namespace {

TEST(MpiWorld, ARankOutsideTheCommunicatorIsToldSo) {
  EXPECT_THAT([] { std::ignore = mpi_world(MPI_COMM_NULL); }, throws<UsageError>("its members"));
}

TEST(MpiWorld, ACommunicatorThatCannotBeDuplicatedIsATransportError) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  const auto refuse_to_copy = [](MPI_Comm, int, void*, void*, void*, int*) -> int {
    return MPI_ERR_OTHER;
  };
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(refuse_to_copy, MPI_COMM_NULL_DELETE_FN, &key, nullptr);
  MPI_Comm_set_attr(comm, key, nullptr);

  EXPECT_THAT([&] { std::ignore = mpi_world(comm); },
              throws<TransportError>("could not make a World", "duplicating"));
  MPI_Comm_free(&comm);
  MPI_Comm_free_keyval(&key);
}

}  // namespace
}  // namespace weightcast::test
