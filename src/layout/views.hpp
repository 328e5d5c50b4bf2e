// Converts between tensors and their descriptions. Errors are UsageErrors that name the tensor.
#pragma once

#include <span>
#include <string>

#include "weightcast/shard.hpp"

namespace weightcast {

[[nodiscard]] TensorSpec spec_of(const std::string& name, const at::Tensor& tensor);

/// Whether the tensor is on a device for which there are no kernels here, such as an NPU. Only ATen
/// may touch its elements, and its `data_ptr` need not be an address.
[[nodiscard]] inline bool is_foreign(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_cpu() && !tensor.is_cuda() && !tensor.is_meta();
}

/// An uninitialised tensor. On the host it uses huge pages where they are available.
[[nodiscard]] at::Tensor allocate_tensor(const TensorSpec& spec, at::Device device);

/// Throws unless `tensor` has that dtype and shape.
void check_spec(const TensorSpec& expected, const at::Tensor& tensor);

/// A shard, as the one part of its own view.
[[nodiscard]] Part part_of(const Shard& shard);

/// The bytes from a tensor's first element to the end of its last.
[[nodiscard]] std::size_t span_bytes(const at::Tensor& tensor);

/// A view of `box`, which must lie inside `tensor`.
[[nodiscard]] at::Tensor view_of(const at::Tensor& tensor, const Box& box);

/// Zeroes boxes of a tensor. Those that repeat down its first dimension, as the padding of each
/// expert does, take one operator.
void zero_boxes(const at::Tensor& tensor, std::span<const Box> boxes);

}  // namespace weightcast
