// Skips the ring for a bucket that is one contiguous run of a host tensor. The transport then sends
// from the tensor or receives into it, and packing or unpacking only takes the digest.
#pragma once

#include <memory>

#include "runtime/job.hpp"

namespace weightcast::runtime {

/// For one transfer, over a transport that takes any buffer.
class TensorSlots {
 public:
  explicit TensorSlots(Job& job);
  TensorSlots(const TensorSlots&) = delete;
  TensorSlots& operator=(const TensorSlots&) = delete;
  /// Stops the transport, which after a failure may still hold rounds that point into tensors.
  ~TensorSlots();

  /// Null if the op needs the ring.
  [[nodiscard]] std::unique_ptr<device::Slot> find(const plan::BucketOp& op) const;

 private:
  [[nodiscard]] std::optional<BoundCopy> source_of(const plan::BucketOp& op) const;
  [[nodiscard]] std::optional<BoundCopy> destination_of(const plan::BucketOp& op) const;

  Job& job_;
  std::shared_ptr<device::Device> host_ = device::open(std::nullopt);
};

}  // namespace weightcast::runtime
