// The command's own messages between ranks. No call here waits without a deadline.
#pragma once

#include <mpi.h>

#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <set>
#include <string>

#include "weightcast/options.hpp"

namespace weightcast::cli {

/// A busy rank reports this often, so that slow is never taken for dead.
inline constexpr std::chrono::milliseconds kBeat(250);

enum class Status : std::uint8_t {
  done,
  busy,
  failed,
  lost,     ///< from rank 0: the job has lost a rank that it needs
  dropped,  ///< from rank 0: the job goes on without the receiver
};

struct Message {
  Status status = Status::done;
  std::string text = {};
  bool all_present = true;  ///< from rank 0: the job has dropped no rank
};

class Post {
 public:
  /// `comm` returns its errors.
  explicit Post(MPI_Comm comm) : comm_(comm) {}

  /// Returns at once. A rank that is lost is found by its silence, so this never fails.
  void send(int to, const Message& message);
  /// Frees the messages that have been taken, and gives the ranks that have yet to take one.
  std::set<int> reap();
  /// Waits until every message has been taken, or `patience` has run out.
  void flush(Seconds patience);

  /// Takes the time that it waits off `patience`. It gives nothing once that has run out, or with
  /// some left if MPI says that the rank is dead.
  [[nodiscard]] std::optional<Message> receive(int from, Seconds& patience);

 private:
  /// MPI cannot cancel one, so it stays here for as long as its peer is frozen.
  struct Transfer {
    int peer;
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm comm_;
  std::list<Transfer> sends_;
  std::list<Transfer> receives_;
};

}  // namespace weightcast::cli
