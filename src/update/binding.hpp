// Gives the plan's copies their addresses.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "device/device.hpp"
#include "plan/itinerary.hpp"

namespace weightcast::update {

/// Throws UsageError unless the tensor's elements are in memory that this rank can reach.
void check_reachable(const std::string& name, const at::Tensor& tensor, std::optional<int> gpu);

/// Throws UsageError unless a tensor of the one dtype can travel as the other.
void check_cast(const TensorSpec& tensor, DType held);

/// Where a tensor's memory is now. It keeps that memory alive, even if the tensor is rebound.
class Binding {
 public:
  /// Throws UsageError if the tensor is not as `spec` says, or out of reach.
  Binding(const TensorSpec& spec, const at::Tensor& tensor, std::optional<int> gpu);

  /// Adds a copy for the manifest entry that starts at index `at`, and travels as `packed`.
  void add_copy(const Shape& at, DType packed, const plan::Copy& copy,
                device::CopyTable& table) const;

 private:
  at::Storage storage_;
  std::byte* data_ = nullptr;
  Shape strides_;
  DType dtype_;
  bool on_gpu_ = false;
};

}  // namespace weightcast::update
