// Where a staged update keeps each parameter until the commit, and in which form.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "plan/plan.hpp"
#include "receiver/shadow_buffers.hpp"

namespace weightcast::receiver {

/// A staged update writes each parameter's shadow instead of the parameter. Usually the shadow is
/// the same parameter over other memory, so its layout runs while the engine generates, and
/// installing is one copy. If the layout cannot run on a shadow, the shadow is a plain parameter
/// that holds the canonical tensors, and the layout runs during the install.
class Staging {
 public:
  /// `rank` and `device` must outlive it.
  Staging(bool is_on_host, const int& rank, std::optional<int> gpu, device::Device& device)
      : is_on_host_(is_on_host), rank_(rank), gpu_(gpu), buffers_(rank, device) {}

  [[nodiscard]] bool is_canonical(const Parameter& parameter) const;
  /// Whether some of the parameter's shadow is in host memory.
  [[nodiscard]] bool is_on_host(const Parameter& parameter) const;

  /// Makes a shadow for each parameter that is written, and fills in the values that the update may
  /// not overwrite. Returns whether it copied any, and leaves that GPU work on the current stream.
  bool prepare(std::span<const Parameter* const> parameters, std::span<const plan::Write> writes,
               const std::function<void()>& progress);
  [[nodiscard]] const Parameter& shadow(plan::Index index) const { return shadows_[index].value(); }
  /// Writes the parameter's runtime tensors. GPU work is left on the current stream.
  void install(plan::Index index, const Parameter& parameter);
  void free();

 private:
  /// Returns the parameter's shadow before it has memory, with the original tensors in place of the
  /// copies.
  [[nodiscard]] Parameter outline_of(const Parameter& parameter) const;
  [[nodiscard]] at::Device place_of(const Parameter& parameter, const at::Tensor& original) const;

  bool is_on_host_;
  const int& rank_;
  std::optional<int> gpu_;
  ShadowBuffers buffers_;
  std::vector<std::optional<Parameter>> shadows_;
  /// The address and size of each block of memory that has been installed, which a tie shares.
  std::set<std::pair<const void*, std::size_t>> installed_;
};

}  // namespace weightcast::receiver
