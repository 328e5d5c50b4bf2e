// The ranks of one `mpirun`, which succeed or fail together and report a failure once.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "cli/flags.hpp"
#include "cli/rank_texts.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/group.hpp"

namespace weightcast::cli {

/// Every rank makes the same calls in the same order.
class MpiJob {
 public:
  /// Runs `body` between MPI's start and its end, and gives the exit status.
  [[nodiscard]] static int run(const Options& options, const std::function<void(MpiJob&)>& body);
  /// Whether the launcher lets the other ranks go on when one has ended.
  [[nodiscard]] static bool is_fault_tolerant();

  [[nodiscard]] const World& world() const { return world_.value(); }
  /// Those of the command line. A Broadcaster needs their `on_wait` for `receive`.
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(hosts_.size()); }
  /// Among the ranks of this host.
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// This rank's share of the cores that the ranks of its host may use.
  [[nodiscard]] int cores() const { return cores_; }
  [[nodiscard]] const std::vector<std::string>& hosts() const { return hosts_; }
  /// "rank 3 on host7".
  [[nodiscard]] std::string name(int rank) const;

  /// As `Group::gather`, but if any `work` throws, every rank throws something that only `run` may
  /// catch.
  Group::Gathered gather_from_survivors(const std::function<std::string()>& work);
  /// These four also throw LostRankError if a rank is lost.
  TextsByRank gather(const std::function<std::string()>& work);
  void together(const std::function<void()>& work);
  void on_rank_0(const std::function<void()>& work);
  void require_same(const std::vector<Setting>& settings);

  /// From now on only the first `count` ranks have work, and nobody waits for the rest.
  void set_workers(int count) { workers_ = count; }
  void drop(const DroppedEngine& engine);

  /// Receives an update that the rank `trainer` is about to send, and throws if it never does.
  Report receive(Broadcaster& broadcaster, int trainer = 0);
  /// A World of the ranks `from` and `to`, in that order. A rank that is in no pair gives nothing.
  [[nodiscard]] std::optional<World> pair_up(std::optional<std::pair<int, int>> ends) const;

 private:
  explicit MpiJob(Options options);
  /// Gives the message of a failure that all ranks know of, if there is one.
  std::optional<std::string> run_body(const std::function<void(MpiJob&)>& body);

  Options options_;
  int rank_ = 0;
  int local_rank_ = 0;
  int cores_ = 1;
  std::vector<std::string> hosts_;
  std::optional<World> world_;
  std::optional<Group> group_;
  int workers_ = 1;
  bool has_lost_ranks_ = false;
  std::stop_source stop_receiving_;
  std::chrono::steady_clock::time_point receiving_since_;
};

}  // namespace weightcast::cli
