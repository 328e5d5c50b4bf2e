// The safetensors format: eight bytes of length, that much JSON, then the tensors' bytes with no
// gap. These are pure functions of bytes. Their errors call the file "it", for the caller to name.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast::checkpoint {

inline constexpr std::int64_t kLengthBytes = 8;

struct Entry {
  TensorSpec spec;
  std::int64_t offset = 0;  ///< from the end of the header
};

/// The length of the JSON, from a file's first `kLengthBytes`, or all that a shorter file has.
[[nodiscard]] std::int64_t parse_length(std::string_view start, std::int64_t file_bytes);

/// The entries, in order of name. Together they cover the `data_bytes` that follow exactly once.
[[nodiscard]] std::vector<Entry> parse_header(std::string_view json, std::int64_t data_bytes);

/// The length and the JSON for tensors that follow in this order, padded to align the first.
[[nodiscard]] std::string format_header(const std::vector<TensorSpec>& tensors);

/// From each tensor's name to its file's, which is relative to the folder and stays inside it.
[[nodiscard]] std::map<std::string, std::string> parse_index(std::string_view json);

}  // namespace weightcast::checkpoint
