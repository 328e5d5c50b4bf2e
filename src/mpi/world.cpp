#include <array>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "membership/rendezvous/backend.hpp"
#include "mpi/call.hpp"
#include "mpi/channel.hpp"
#include "mpi/faults.hpp"
#include "mpi/transport.hpp"
#include "weightcast/error.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast {
namespace {

using control::check_mpi;

void check_threading() {
  const auto lock = control::lock_mpi();
  int initialized = 0;
  int finalized = 0;
  int level = MPI_THREAD_SINGLE;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (initialized != 0 && finalized == 0) {
    MPI_Query_thread(&level);
  }
  if (level < MPI_THREAD_SERIALIZED) {
    throw UsageError(
        "weightcast calls MPI from a thread of its own; first call MPI_Init_thread with "
        "MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE");
  }
}

/// It is never freed: MPI would give its number to a later communicator, which would then get the
/// messages that a rank sent after this one had stopped listening.
MPI_Comm duplicate(MPI_Comm comm) {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  auto lock = control::lock_mpi();
  check_mpi(MPI_Comm_idup(comm, &copy, &request), "duplicating the communicator");
  const Backoff backoff;
  for (int done = 0; done == 0;) {
    lock.unlock();  // another World may be in the middle of an update
    backoff.pause();
    lock.lock();
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "duplicating the communicator");
  }
  check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "setting an error handler");
  return copy;
}

class MpiBackend final : public World::Backend {
 public:
  explicit MpiBackend(MPI_Comm comm)
      : control_(duplicate(comm)),
        data_(std::make_shared<transport::MpiFabric>(transport::MpiFabric{duplicate(comm)})) {
    const auto lock = control::lock_mpi();
    control::survive_broken_pipes();
    MPI_Comm_rank(comm, &rank_);
    MPI_Comm_size(comm, &size_);
    int length = 0;
    check_mpi(MPI_Get_processor_name(host_.data(), &length), "naming this host");
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] membership::Member self() const override { return {.host = host_.data()}; }

  std::unique_ptr<control::Channel> open_channel() override {
    return control::mpi_channel(control_, channels_++);
  }
  std::unique_ptr<transport::Connector> host_connector(const membership::View& view) override {
    return transport::mpi_connector(data_, view.ranks(), rank_);
  }
  [[nodiscard]] Transport host_transport() const override { return Transport::mpi; }

 private:
  MPI_Comm control_;
  std::shared_ptr<transport::MpiFabric> data_;
  int rank_ = 0;
  int size_ = 0;
  std::array<char, MPI_MAX_PROCESSOR_NAME> host_{};
  int channels_ = 0;
};

}  // namespace

World mpi_world(MPI_Comm comm) {
  check_threading();
  if (comm == MPI_COMM_NULL) {
    throw UsageError("the communicator is MPI_COMM_NULL; only its members may make a World");
  }
  return outside_update(-1, "could not make a World",
                        [&] { return World(std::make_shared<MpiBackend>(comm)); });
}

}  // namespace weightcast
