// The ranks of one `mpirun`, which succeed or fail together and say why once.
#pragma once

#include <mpi.h>

#include <functional>
#include <string>
#include <vector>

#include "cli/request.hpp"
#include "weightcast/options.hpp"

namespace weightcast::cli {

/// Every rank makes the same calls in the same order, and none during a call to the library.
class Job {
 public:
  /// Runs `body` between MPI's start and its end, and gives the exit status.
  [[nodiscard]] static int run(const std::function<void(Job&)>& body);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Among the ranks of this host.
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// This rank's share of the cores that the ranks of its host may use.
  [[nodiscard]] int cores() const { return cores_; }

  /// How long a rank may be silent.
  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  /// Runs `work` on another thread, for however long it takes, and returns once every rank's has.
  /// If any throws, every rank throws something that only `run` may catch.
  void together(const std::function<void()>& work);

  /// Fails in the same way unless every rank gives the same settings.
  void require_same(const std::vector<Setting>& settings);

 private:
  struct Message;
  /// Rank 0 makes one answer of every rank's message.
  using Judge = std::function<Message(const std::vector<Message>&)>;

  Job();

  Message consult(const Message& mine, const Judge& judge);
  void send(int to, const Message& message) const;
  [[nodiscard]] Message receive(int from, Seconds patience) const;
  void await(int peer, Seconds patience, const std::function<int(int& done)>& poll) const;

  [[nodiscard]] std::string share_failure(const std::string& what);
  /// Ends the process without MPI's farewell, which would wait for a dead or frozen peer.
  [[noreturn]] static void abandon(const std::string& what, bool speak_first);

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  int cores_ = 1;
  Seconds timeout_ = Options().timeout;
  std::string own_failure_;
};

}  // namespace weightcast::cli
