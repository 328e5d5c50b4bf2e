#include "control/mpi_channel.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <list>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "control/mpi_call.hpp"

namespace weightcast::control {
namespace {

struct Pending {
  int peer;
  Bytes bytes;
  MPI_Request request = MPI_REQUEST_NULL;

  bool done() {
    int flag = 0;
    const int code = MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
    if (code != MPI_SUCCESS) {
      check_mpi(code, text("exchanging a control message with rank ", peer));
    }
    return flag != 0;
  }
};

std::unique_lock<std::mutex> enter_mpi() {
  auto lock = lock_mpi();
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0) {
    throw Failure("MPI is finalised; destroy every Broadcaster before MPI_Finalize");
  }
  return lock;
}

/// It is never destroyed, so its buffers outlive every exit handler.
std::list<Pending>& abandoned() {
  static auto* const messages = new std::list<Pending>;
  return *messages;
}

class MpiChannel final : public Channel {
 public:
  MpiChannel(MPI_Comm comm, int tag) : comm_(comm), tag_(tag) {}
  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;

  // A message under way cannot be cancelled, and a peer that thaws would still use its buffer.
  ~MpiChannel() override {
    const auto lock = lock_mpi();
    abandoned().splice(abandoned().end(), sends_);
    abandoned().splice(abandoned().end(), receives_);
  }

  void send(int to, Bytes bytes) override {
    if (bytes.size() > std::numeric_limits<int>::max()) {
      throw Failure(
          text("a control message of ", bytes.size(), " bytes is past the limit of 2 GiB"));
    }
    const auto lock = enter_mpi();
    Pending& pending = sends_.emplace_back(Pending{to, std::move(bytes)});
    check_mpi(MPI_Isend(pending.bytes.data(), static_cast<int>(pending.bytes.size()), MPI_BYTE, to,
                        tag_, comm_, &pending.request),
              "sending a control message");
  }

  std::optional<Envelope> receive() override {
    const auto lock = enter_mpi();
    reap_sends();
    start_receive();
    // A long message from a frozen rank must hold up that rank's messages alone.
    for (auto pending = receives_.begin(); pending != receives_.end(); ++pending) {
      const bool is_next =
          std::ranges::find(receives_.begin(), pending, pending->peer, &Pending::peer) == pending;
      if (is_next && pending->done()) {
        Envelope envelope{pending->peer, std::move(pending->bytes)};
        receives_.erase(pending);
        return envelope;
      }
    }
    return std::nullopt;
  }

  bool flushed() override {
    const auto lock = enter_mpi();
    reap_sends();
    return sends_.empty();
  }

 private:
  void reap_sends() { sends_.remove_if(std::mem_fn(&Pending::done)); }

  void start_receive() {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, tag_, comm_, &found, &message, &status),
              "looking for control messages");
    if (found == 0) {
      return;
    }
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    Pending& pending = receives_.emplace_back(Pending{status.MPI_SOURCE, Bytes(size)});
    check_mpi(MPI_Imrecv(pending.bytes.data(), size, MPI_BYTE, &message, &pending.request),
              "receiving a control message");
  }

  MPI_Comm comm_;
  int tag_;
  std::list<Pending> sends_;
  std::list<Pending> receives_;
};

}  // namespace

std::unique_ptr<Channel> mpi_channel(MPI_Comm comm, int tag) {
  return std::make_unique<MpiChannel>(comm, tag);
}

}  // namespace weightcast::control
