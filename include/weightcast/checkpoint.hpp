// Reading Hugging Face folders, and writing safetensors files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "weightcast/tensor.hpp"

namespace at {
class Tensor;
}  // namespace at

namespace weightcast {

struct Shard;  // weightcast/shard.hpp

/// A folder with one safetensors file, or an index and many. It keeps no file open, copies are
/// cheap, and any number of threads may read. Whatever is wrong with a file is a CheckpointError.
class Checkpoint {
 public:
  /// Checks the index and every header, and reads no weights. Experts that transformers stored
  /// fused are listed one by one if `expected`, usually `Model::tensors()`, names them so.
  /// Likewise, names lose the `language_model.` after `model.` if `expected` has none.
  [[nodiscard]] static Checkpoint open(const std::filesystem::path& folder,
                                       const std::vector<TensorSpec>& expected = {});

  /// The tensors are sorted by name.
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const;

  /// Fills the shard's view, converting to its dtype, and reads no byte outside its box. Refuses a
  /// file that has changed since `open`.
  void read(const Shard& shard) const;

  /// A hash of every name, dtype and shape, and of 64 KiB of values at most. It tells one training
  /// step from another, however the files are split, but can miss a change to a few values.
  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  struct State;

  explicit Checkpoint(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Writes tensors with any strides and on any device, holding a copy of at most one. The write is
/// atomic: `path` gets the complete file, or is left as it was.
void write_safetensors(const std::filesystem::path& path, const NamedTensors& tensors);

}  // namespace weightcast
