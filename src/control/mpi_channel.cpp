#include "control/mpi_channel.hpp"

#include <algorithm>
#include <limits>
#include <list>
#include <map>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "base/text.hpp"
#include "control/mpi_call.hpp"
#include "control/mpi_faults.hpp"

namespace weightcast::control {
namespace {

// News of a death comes from the launcher, and so can overtake the rank's last messages.
constexpr std::chrono::milliseconds kLastWords{50};

struct Pending {
  int peer;
  Bytes bytes;
  MPI_Request request = MPI_REQUEST_NULL;
  bool is_lost = false;  ///< its peer died first
  bool is_awaited = true;

  /// Takes what MPI said of the request.
  void note(int code) {
    if (code != MPI_SUCCESS) {
      is_lost = is_death(code);
      if (!is_lost) {
        check_mpi(code, text("exchanging a control message with rank ", peer));
      }
    }
  }

  bool done() {
    int flag = 0;
    if (!is_lost) {
      note(MPI_Test(&request, &flag, MPI_STATUS_IGNORE));
    }
    return flag != 0 && !is_lost;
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

void abandon(std::list<Pending>& messages, int peer) {
  for (auto next = messages.begin(); next != messages.end();) {
    if (const auto message = next++; message->peer == peer) {
      abandoned().splice(abandoned().end(), messages, message);
    }
  }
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
    if (deaths_.contains(to)) {
      return;
    }
    Pending& pending = sends_.emplace_back(Pending{to, std::move(bytes)});
    pending.note(MPI_Isend(pending.bytes.data(), static_cast<int>(pending.bytes.size()), MPI_BYTE,
                           to, tag_, comm_, &pending.request));
  }

  std::optional<Envelope> receive() override {
    const auto lock = enter_mpi();
    reap_sends();
    const bool is_quiet = !start_receive();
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
    return is_quiet ? next_obituary() : std::nullopt;
  }

  bool flushed() override {
    const auto lock = enter_mpi();
    reap_sends();
    return std::ranges::all_of(
        sends_, [](const Pending& pending) { return pending.is_lost || !pending.is_awaited; });
  }

  void write_off(int rank) override {
    for (Pending& pending : sends_) {
      pending.is_awaited &= pending.peer != rank;
    }
  }

 private:
  struct Death {
    Clock::time_point learnt = Clock::now();
    bool is_announced = false;
  };

  void reap_sends() {
    if (acknowledge_deaths(comm_) > deaths_.size()) {
      for (const int rank : dead_ranks(comm_)) {
        deaths_.try_emplace(rank);
        abandon(sends_, rank);
      }
    }
    sends_.remove_if([](Pending& pending) { return pending.done(); });
  }

  /// Returns whether there may be more to start.
  bool start_receive() {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    const int code = MPI_Improbe(MPI_ANY_SOURCE, tag_, comm_, &found, &message, &status);
    if (is_death(code)) {
      return true;  // the next call acknowledges it
    }
    check_mpi(code, "looking for control messages");
    if (found == 0) {
      return false;
    }
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    Pending& pending = receives_.emplace_back(Pending{status.MPI_SOURCE, Bytes(size)});
    pending.note(MPI_Imrecv(pending.bytes.data(), size, MPI_BYTE, &message, &pending.request));
    if (const auto death = deaths_.find(pending.peer);
        death != deaths_.end() && death->second.is_announced) {
      abandon(receives_, death->first);
    }
    return true;
  }

  std::optional<Envelope> next_obituary() {
    for (auto& [rank, death] : deaths_) {
      if (!death.is_announced && Clock::now() - death.learnt > kLastWords) {
        death.is_announced = true;
        abandon(receives_, rank);
        return Envelope{.from = rank, .bytes = {}, .is_obituary = true};
      }
    }
    return std::nullopt;
  }

  MPI_Comm comm_;
  int tag_;
  std::list<Pending> sends_;
  std::list<Pending> receives_;
  std::map<int, Death> deaths_;
};

}  // namespace

std::unique_ptr<Channel> mpi_channel(MPI_Comm comm, int tag) {
  return std::make_unique<MpiChannel>(comm, tag);
}

}  // namespace weightcast::control
