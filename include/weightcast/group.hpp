// Steps that all ranks of a World take together, outside any update.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "weightcast/options.hpp"
#include "weightcast/world.hpp"

namespace weightcast {

/// For a launcher's own work, such as loading and comparing settings. It has the heartbeats and the
/// failure detector of an update, so slow work is never taken for a lost rank. Rank 0 leads it. A
/// World may serve a Group beside its Broadcaster, if all ranks make the two in the same order.
class Group {
 public:
  struct Gathered {
    /// By rank. Rank 0 gets every worker's text, and each other rank gets that of rank 0.
    std::map<int, std::string> texts;
    /// The ranks that have died or fallen silent since the last call, each with the reason. They
    /// take no further part, and get a DroppedError if they come back.
    std::map<int, std::string> lost;
  };

  /// Every rank of `world` makes one. Of the options, it uses the two timeouts and `on_wait`.
  Group(const World& world, const Options& options);
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;
  ~Group();

  /// Every rank calls this, and runs its own `work`, which has no deadline. If that throws on any
  /// rank, a HookError is thrown on all. If rank 0 is lost, the others get a LostRankError. With
  /// `workers`, only the ranks below that number work, and nobody waits for the rest.
  Gathered gather(const std::function<std::string()>& work,
                  std::optional<int> workers = std::nullopt);

  /// On rank 0, goes on without ranks that are known to be lost. They are not listed in `lost`.
  void drop(const std::vector<int>& ranks, const std::string& reason);

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace weightcast
