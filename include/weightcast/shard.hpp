// Shards map a rank's memory to the checkpoint's names and shapes, which trainers and engines both
// use to identify tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast {

/// A box of one checkpoint tensor, and the memory that holds it. A fused or interleaved weight is
/// several shards.
struct Shard {
  std::string name;  ///< of the tensor, in the Hugging Face checkpoint
  Shape shape;       ///< of the whole tensor
  Shape offset;      ///< of the view within it
  at::Tensor view;   ///< with any strides, on the host or on this rank's GPU
  /// Declares a cast: the tensor is sent in this dtype, whatever the view holds. Casts are offered
  /// among float32, bfloat16 and float16, and round to nearest even.
  std::optional<DType> dtype = std::nullopt;
  /// Makes the values on demand, for a trainer that does not hold them as they are sent. `view`
  /// then gives only their shape, dtype and device. It runs several times in an update, on the
  /// thread that takes it, and must give the same bytes each time. It must run no collective, since
  /// ranks call it at different times. A rank keeps only a few results for each of its routes.
  std::function<at::Tensor()> compute = {};

  /// A shard that is the entire tensor.
  [[nodiscard]] static Shard whole(std::string name, at::Tensor view);
};

/// One shard for each part of `local`, as views of `data`, which has its shape and dtype.
[[nodiscard]] std::vector<Shard> shards_of(const LocalTensor& local, const at::Tensor& data);

[[nodiscard]] at::ScalarType to_scalar_type(DType dtype);
/// Throws UsageError for a type that weightcast does not carry.
[[nodiscard]] DType to_dtype(at::ScalarType type);

}  // namespace weightcast
