// The ranks of one `mpirun`, which succeed or fail together and say why.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cli/post.hpp"
#include "cli/request.hpp"
#include "cli/watchdog.hpp"
#include "weightcast/options.hpp"

namespace weightcast::cli {

/// Every rank makes the same calls in the same order, and none during a call to the library.
class Job {
 public:
  /// Is told of a lost rank. Gives the ranks to go on without, or none if the job needs it.
  using Triage = std::function<std::vector<int>(int lost, const std::string& reason)>;

  /// Runs `body`, which ends with `together`, between MPI's start and its end, and gives the exit
  /// status. A rank may be silent for `timeout`.
  [[nodiscard]] static int run(Seconds timeout, const std::function<void(Job&)>& body);
  /// Whether the launcher lets the other ranks run on when one has ended.
  [[nodiscard]] static bool outlives_a_rank();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Among the ranks of this host.
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// This rank's share of the cores that the ranks of its host may use.
  [[nodiscard]] int cores() const { return cores_; }
  [[nodiscard]] std::string host(int rank) const;
  /// "rank 3 on host7".
  [[nodiscard]] std::string name(int rank) const;

  /// Runs `work` on another thread, for however long it takes, and returns once every rank's has.
  /// If any throws, every rank throws something that only `run` may catch. It throws DroppedError
  /// if the job goes on without this rank.
  void together(const std::function<void()>& work);

  /// Gives rank 0 every rank's text, and the others nothing.
  [[nodiscard]] std::vector<std::string> gather(const std::string& mine);

  /// Fails as `together` does unless every rank gives the same settings.
  void require_same(const std::vector<Setting>& settings);

  /// From now on only the first `count` ranks have work. The rest look on: they wait for those, and
  /// nobody waits for them.
  void set_workers(int count) { workers_ = count; }
  /// These two count on rank 0 alone.
  void set_triage(Triage triage) { triage_ = std::move(triage); }
  void go_on_without(const std::vector<int>& ranks);

  /// Ends the process unless the result is destroyed in time. For MPI's collectives.
  [[nodiscard]] Watchdog guard(const std::string& doing) const;
  /// How long a rank waits for rank 0, which may itself be waiting for a silent rank and then knows
  /// better whom to blame.
  [[nodiscard]] Seconds patience_with_leader() const;

 private:
  using Messages = std::map<int, Message>;
  /// Rank 0 makes one answer of every worker's message.
  using Judge = std::function<Message(const Messages&)>;

  explicit Job(Seconds timeout);
  void survey();

  Message consult(const Message& mine, const Judge& judge);
  [[nodiscard]] Messages collect(const Message& mine);
  void announce(Message verdict);
  [[nodiscard]] std::string explain_loss(int rank, Seconds patience_left) const;

  [[nodiscard]] std::string share_failure(const std::string& what);
  /// Ends the process without MPI's farewell, which would wait for a dead or frozen peer.
  [[noreturn]] static void abandon(const std::string& what, bool speak_first);
  void finalize(int status);

  Seconds timeout_;
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  int cores_ = 1;
  std::string hosts_;  // MPI_MAX_PROCESSOR_NAME characters for each rank
  std::optional<Post> post_;

  int workers_ = 1;
  Triage triage_;
  std::set<int> absent_;
  bool all_present_ = true;
  std::string own_failure_;
};

}  // namespace weightcast::cli
