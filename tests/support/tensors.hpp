// Copies tensors to and from this run's device, as `copy_now` does bytes.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <functional>

#include "support/gpu.hpp"

namespace weightcast::test {

/// Copies all of `tensor`'s storage into that of `bytes`, and gives the same view of the copy.
inline at::Tensor replicate(const at::Tensor& tensor, const at::Tensor& bytes) {
  copy_now(bytes.data_ptr(), tensor.storage().data(), tensor.storage().nbytes());
  at::Tensor replica = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(bytes.storage()),
                                                                bytes.key_set(), tensor.dtype());
  replica.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
  return replica;
}

/// A copy on this run's device, with the same strides. On the double, the only ATen operators that
/// work on it are those that copy or fill it, and views such as `narrow` and `t`.
[[nodiscard]] inline at::Tensor to_device(const at::Tensor& host) {
  return replicate(host, device_bytes(static_cast<std::int64_t>(host.storage().nbytes())));
}

/// What a tensor holds at this moment, whatever a stream has yet to do to it. A host tensor is
/// returned as it is.
[[nodiscard]] inline at::Tensor to_host(const at::Tensor& tensor) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  return tensor.is_cpu() ? tensor : replicate(tensor, at::empty({bytes}, at::kByte));
}

/// Lets `change` write a tensor as if it were on the host. Nothing else may be writing its storage.
inline void modify(const at::Tensor& tensor, const std::function<void(const at::Tensor&)>& change) {
  const at::Tensor host = to_host(tensor);
  change(host);
  if (!tensor.is_cpu()) {
    copy_now(tensor.storage().mutable_data(), host.storage().data(), host.storage().nbytes());
  }
}

}  // namespace weightcast::test
