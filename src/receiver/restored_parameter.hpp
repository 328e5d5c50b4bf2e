// Runs a layout's restore and post-process steps. No other code calls them.
#pragma once

#include <optional>
#include <vector>

#include "binding/binding.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// Throws UsageError for a tensor whose elements share memory.
void check_writable(const std::string& name, const at::Tensor& tensor);

/// A parameter in canonical form, from restore until post-process. An exception from its layout, or
/// a breach of the layout's contract, is a HookError.
class RestoredParameter {
 public:
  /// Restores `parameter`, which must outlive this.
  RestoredParameter(const Parameter& parameter, Overwrite overwrite, int rank,
                    std::optional<int> gpu);

  [[nodiscard]] const Binding& binding(std::size_t canonical) const { return bindings_[canonical]; }
  /// The canonical tensors, or for a foreign one its copy on the host.
  [[nodiscard]] const Tensors& tensors() const { return landing_; }
  void copy_from(const RestoredParameter& other) const;

  /// Zeroes the padding, and makes the runtime tensors.
  void post_process() const;

 private:
  const Parameter* parameter_;
  int rank_;
  std::vector<const void*> runtime_addresses_;
  Tensors canonical_;
  /// Where the bytes of each canonical tensor land: in itself, or on the host if it is foreign. A
  /// device may keep a tensor in a format of its own, which only a copy into the whole tensor is
  /// sure to respect.
  Tensors landing_;
  std::vector<Binding> bindings_;
};

}  // namespace weightcast::receiver
