// The `main` of every multi-rank test program.
#include "support/ranks.hpp"

#include <gtest/gtest.h>
#include <mpi.h>

#include <cstdlib>
#include <iostream>

#include "base/backoff.hpp"
#include "base/text.hpp"
#include "support/backend.hpp"

namespace weightcast::test {
namespace {

// Kept apart from each other and from the tests' own collectives, which a failure may cut short.
MPI_Comm verdicts = MPI_COMM_NULL;
MPI_Comm barriers = MPI_COMM_NULL;
int own_rank = 0;
int world_size = 0;

void wait_for(MPI_Request& request) {
  const Backoff backoff;
  int done = 0;
  while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0) {
    backoff.pause();
  }
}

/// Prints failures at once, since the other ranks may now hang, and shares each test's verdict.
class RankListener final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    name_ = text(test.test_suite_name(), '.', test.name());
  }

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) {
      std::cerr << text("[ rank ", rank(), " ] ", name_, ": ", result);
    }
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    settle_backend();
    int failed = test.result()->Failed() ? rank() : -1;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, verdicts, &request);
    wait_for(request);
    if (rank() == 0 && failed > 0) {
      ADD_FAILURE() << "the test failed on rank " << failed;
    }
  }

  std::string name_;
};

int run_tests() {
  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  if (rank() != 0) {
    delete listeners.Release(listeners.default_result_printer());
  }
  listeners.Append(new RankListener);
  const int status = RUN_ALL_TESTS();
  if (testing::UnitTest::GetInstance()->test_to_run_count() == 0) {
    std::cerr << "no test matches the filter\n";
    return EXIT_FAILURE;
  }
  return status;
}

}  // namespace

int rank() { return own_rank; }
int size() { return world_size; }

void barrier() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(barriers, &request);
  wait_for(request);
}

Options options() {
  Options options;
  options.timeout = std::chrono::seconds(20);
  options.join_timeout = std::chrono::seconds(20);
  options.share_rings = false;  // the ranks are on one host, and would never use the transport
  select_backend(options);
  return options;
}

}  // namespace weightcast::test

int main(int argc, char** argv) {
  namespace test = weightcast::test;
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  if (threading != MPI_THREAD_MULTIPLE) {
    std::cerr << "the tests need an MPI with MPI_THREAD_MULTIPLE\n";
    return EXIT_FAILURE;
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &test::own_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &test::world_size);
  MPI_Comm_dup(MPI_COMM_WORLD, &test::verdicts);
  MPI_Comm_dup(MPI_COMM_WORLD, &test::barriers);
  testing::InitGoogleTest(&argc, argv);
  const int status = test::run_tests();
  MPI_Finalize();
  return status;
}
