// One rank of a test: what it holds, how it joins, and whether it has the right bytes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "commit/phase.hpp"
#include "support/ranks.hpp"
#include "support/tensors.hpp"
#include "update/tapped_world.hpp"
#include "update/values.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {

/// A layout that keeps each canonical tensor reversed along its first dimension, and cannot invert.
/// Its scratch memory starts out poisoned.
class Reversed : public Layout {
 public:
  Tensors restore(const Parameter& parameter, Overwrite overwrite) const override;
  void post_process(const Parameter& parameter, const Tensors& canonical) const override;
  static at::Tensor form(const at::Tensor& canonical);

  std::function<void()> before_post_process;
  mutable int restores = 0;
  mutable int post_processes = 0;
};

/// A box of one tensor, held by itself.
LocalTensor local(const TensorSpec& tensor, const std::optional<Box>& box = std::nullopt);

/// Boxes of several tensors, one below the other.
LocalTensor fused(const std::vector<std::pair<TensorSpec, Box>>& parts);

/// Whether a control message, as a tap sees it, is the order to begin that phase.
bool orders(const Bytes& message, commit::Phase phase);

/// For a suite that runs in each mode.
inline const auto kModes = testing::Values(Mode::in_place, Mode::staged);
std::string name_mode(const testing::TestParamInfo<Mode>& info);

class Peer {
 public:
  using Form = std::function<at::Tensor(const at::Tensor&)>;

  /// Makes this rank a trainer that holds `local`, in `memory` if given. Returns the memory,
  /// which with `on_gpu` is on this run's device: use `to_device`, `to_host` and `modify` for it.
  at::Tensor offer(const LocalTensor& local, at::Tensor memory = {}, bool on_gpu = false);
  /// Makes this rank a rollout with a plain parameter.
  at::Tensor want(const LocalTensor& local, at::Tensor memory = {}, bool on_gpu = false);
  /// Likewise with a layout, which should turn the canonical tensor into `form(canonical)`.
  void want(const LocalTensor& local, std::shared_ptr<const Layout> layout, Form form);
  std::shared_ptr<Reversed> want_reversed(const LocalTensor& local);
  void want_transposed(const LocalTensor& local);

  /// All ranks call these together.
  void connect();
  /// Trainers write `version` and send it, and the others receive.
  Report update(Version version, const std::optional<std::vector<std::string>>& only = {});
  void check();

  void write_sources(Version version) const;
  /// A parameter's runtime tensor, which may be on the GPU.
  at::Tensor memory(std::size_t parameter) const { return targets_[parameter].memory; }
  /// Whether every runtime byte equals a cold load's at this moment. It waits for no stream.
  testing::AssertionResult holds(Version version) const;
  testing::AssertionResult holds(const VersionOf& version_of) const;
  /// Whether, on a rollout rank, a step can enter at once and finds all of that version.
  testing::AssertionResult serves(Version version) const;

  std::optional<Trainer> trainer;
  std::optional<Rollout> rollout;
  Options options = test::options();
  std::shared_ptr<Tap> tap = std::make_shared<Tap>();
  std::optional<Broadcaster> broadcaster;

 private:
  struct Held {
    LocalTensor local;
    at::Tensor memory;
    Form form;
  };

  std::vector<Held> sources_;
  std::vector<Held> targets_;
};

}  // namespace weightcast::test
