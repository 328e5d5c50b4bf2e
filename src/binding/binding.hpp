// Binds the plan's copies to the addresses of real tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "device/device.hpp"
#include "plan/rank_schedule.hpp"

namespace weightcast {

using BoundCopy = device::Digester::Term;

[[nodiscard]] device::CopyTable table_of(std::span<const BoundCopy> copies);

/// Throws UsageError unless the tensor's elements are in memory that this rank can access. A view
/// must still share the storage of its base.
void check_reachable(const std::string& name, const at::Tensor& tensor, std::optional<int> gpu);

/// Throws UsageError unless a tensor held as `held` can be cast to the declared dtype.
void check_cast(const TensorSpec& tensor, DType held);

/// A tensor's current memory. The binding keeps that memory alive, even if the tensor is rebound.
///
/// The binding of a foreign tensor is only for reading. Each call brings the elements that it
/// covers to the host, and gives a temporary there. That of a computed tensor does likewise on the
/// tensor's own device, so that its copies do not keep all of the tensor alive.
class Binding {
 public:
  /// Throws UsageError if the tensor does not match `spec`, or this rank cannot access it.
  Binding(const TensorSpec& spec, const at::Tensor& tensor, std::optional<int> gpu,
          bool is_computed = false);

  /// A copy within one of the tensor's parts.
  [[nodiscard]] BoundCopy bind(const Part& part, const plan::Copy& copy) const;
  /// All of a tensor that is not empty, to be packed at `offset`.
  [[nodiscard]] BoundCopy whole(std::int64_t offset = 0) const;
  /// A view of a box of the tensor, valid while the binding lives.
  [[nodiscard]] at::Tensor view(const Box& box) const;
  /// The device of the memory that `bind` and `view` point to.
  [[nodiscard]] at::Device device() const {
    return memory_ == device::Memory::gpu ? storage_.device() : at::kCPU;
  }

 private:
  /// A run of the box that has these strides, and starts `origin` elements into the tensor.
  [[nodiscard]] BoundCopy bind_run(std::int64_t origin, const Shape& strides, DType packed,
                                   const kernels::Run& run) const;

  at::Tensor fetched_from_;  // defined in place of `data_`
  at::Storage storage_;
  std::byte* data_ = nullptr;
  Shape shape_;
  Shape strides_;
  DType dtype_;
  device::Memory memory_ = device::Memory::host;
};

}  // namespace weightcast
