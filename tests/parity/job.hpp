// The example's model on four ranks: two train, and two are an engine.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine.hpp"
#include "learner.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {

using Parameters = std::vector<Parameter>;

/// Every rank makes every call, and gets the same result. A score is the log-probabilities after
/// each of some fixed tokens.
class Job {
 public:
  /// The engine's kernels expect `layout`, and `rule` makes its parameters. Sends a first version.
  Job(std::string layout, const LayoutRule& rule);
  explicit Job(const std::string& layout);

  void update();
  /// The trainer takes an optimizer step on sequences that the engine samples.
  void learn();

  /// By the engine that took the updates.
  [[nodiscard]] at::Tensor hot_score() const;
  /// By an engine that has just loaded the trainer's present weights.
  [[nodiscard]] at::Tensor cold_score() const { return score(cold_load(layout_)); }
  /// By the trainer, with its weights rounded to the dtypes that it sends.
  [[nodiscard]] at::Tensor trainer_score() const;

  /// New parameters, filled and post-processed once with no Broadcaster. A trainer rank gets the
  /// first engine rank's, so that all can take the same path through a test.
  [[nodiscard]] Parameters cold_load(const std::string& layout) const;
  [[nodiscard]] at::Tensor score(const Parameters& parameters) const;

 private:
  [[nodiscard]] rl::Checkpoint checkpoint() const;

  std::string layout_;
  rl::Group everyone_;
  rl::Group side_;
  std::optional<rl::Learner> learner_;
  Parameters parameters_;
  std::optional<Broadcaster> broadcaster_;
  Version version_ = 0;
};

}  // namespace weightcast::test
