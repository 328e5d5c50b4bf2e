// Locates each tensor of a Hugging Face folder, and reads boxes of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/file.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::checkpoint {

struct WeightFile {
  std::filesystem::path path;
  Stamp stamp;
};

struct StoredTensor {
  TensorSpec spec;
  std::size_t file = 0;
  std::int64_t offset = 0;  ///< from the start of the file
};

struct Folder {
  std::vector<WeightFile> files;
  std::vector<StoredTensor> tensors;  ///< in order of name

  /// As `Checkpoint::open`.
  [[nodiscard]] static Folder scan(const std::filesystem::path& path,
                                   const std::vector<TensorSpec>& expected);

  /// Reads a box that lies within the tensor, in row-major order.
  void read(const StoredTensor& tensor, const Box& box, std::byte* into) const;

  [[nodiscard]] std::uint64_t fingerprint() const;
};

}  // namespace weightcast::checkpoint
