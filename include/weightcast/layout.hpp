// Parameters are what an engine's kernels read, and layouts say how they follow from the
// checkpoint's form. The library calls a layout, so no caller can skip or repeat a step.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "weightcast/shard.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast {

using Tensors = std::vector<at::Tensor>;
struct Parameter;

/// How much of a parameter an update is about to write.
enum class Overwrite : std::uint8_t { whole, part };

/// A pure function from canonical tensors to runtime tensors.
///
/// In each update that writes a parameter, `restore` runs once before its first byte lands and
/// `post_process` once after its last. Both run on the thread that takes the update, with autograd
/// off, and leave any GPU work on the current stream. An exception fails the update on every rank.
///
/// `check()` also runs both, on a shadow copy of the parameter and while engines generate, unless
/// the layout is unstageable, or neither invertible nor in place. So touch no tensor but those of
/// the arguments.
class Layout {
 public:
  virtual ~Layout() = default;

  /// True if `restore` gives views of the runtime tensors. Any other layout's canonical tensors
  /// count against `Options::max_open_bytes`.
  [[nodiscard]] virtual bool in_place() const { return false; }

  /// True if `restore` can recover the present values, so that a part of them may be written alone.
  /// Otherwise such an update is refused when it is planned. Quantised layouts return false.
  [[nodiscard]] virtual bool invertible() const { return in_place(); }

  /// False if `post_process` changes anything but its parameter's runtime tensors, as when it calls
  /// an engine's own loader. Staged mode then keeps the canonical tensors, and runs the layout
  /// after the commit, in the pause. It runs any other layout earlier, on a shadow copy.
  [[nodiscard]] virtual bool stageable() const { return true; }

  /// The runtime tensors that a parameter must have. By default, like the canonical ones. Throws
  /// UsageError, with the numbers, for tensors that the layout cannot take.
  [[nodiscard]] virtual std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const;

  /// Writable tensors, one for each of `parameter.canonical`. For `Overwrite::part` they hold the
  /// present values, and the runtime tensors must keep their bytes: `check()` asks for this while
  /// engines generate. By default they are new and uninitialised, beside the runtime tensors
  /// or, if there are none, on the host.
  [[nodiscard]] virtual Tensors restore(const Parameter& parameter, Overwrite overwrite) const;

  /// Writes `parameter.runtime` from what `restore` gave, into the storage that it already has:
  /// captured graphs hold its address.
  virtual void post_process(const Parameter& parameter, const Tensors& canonical) const = 0;
};

/// The runtime form is the canonical one, and copies land in place. The other built-in layouts are
/// in weightcast/layouts.hpp.
[[nodiscard]] std::shared_ptr<const Layout> plain_layout();

/// One or more runtime tensors that are restored, written and post-processed together.
struct Parameter {
  std::string name;
  std::vector<LocalTensor> canonical;
  Tensors runtime;
  std::shared_ptr<const Layout> layout = plain_layout();

  /// A plain parameter over memory that the engine already has.
  [[nodiscard]] static Parameter from_shards(std::string name, const std::vector<Shard>& shards);
  /// A parameter named after its first tensor, with new, uninitialised runtime tensors.
  [[nodiscard]] static Parameter allocate(std::vector<LocalTensor> canonical,
                                          std::shared_ptr<const Layout> layout, at::Device device);
};

/// Picks the layout for a weight, which comes with its scale if it is stored quantised.
using LayoutRule = std::function<std::shared_ptr<const Layout>(const std::vector<LocalTensor>&)>;

/// One parameter for each weight of a rank, as `Model::rollout_tensors` lists them.
[[nodiscard]] std::vector<Parameter> allocate_parameters(std::vector<LocalTensor> tensors,
                                                         const LayoutRule& rule, at::Device device);

}  // namespace weightcast
