// Checkpoints written byte by byte, so that tests can write wrong ones.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "weightcast/error.hpp"

namespace weightcast::checkpoint {

inline auto refuses(const std::string& cause) {
  return ::testing::ThrowsMessage<CheckpointError>(::testing::HasSubstr(cause));
}

inline std::string length_bytes(std::uint64_t length) {
  std::string bytes;
  for (int byte = 0; byte < 8; ++byte) {
    bytes += static_cast<char>(length >> (8 * byte));
  }
  return bytes;
}

inline std::string safetensors(const std::string& json, const std::string& data) {
  return length_bytes(json.size()) + json + data;
}

/// A header's member.
inline std::string entry(const std::string& name, const std::string& dtype,
                         const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

class InFolder : public ::testing::Test {
 protected:
  InFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "a checkpoint XXXXXX";
    folder = mkdtemp(pattern.data());
  }
  ~InFolder() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  void write(const std::string& name, const std::string& bytes) const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
  }

  std::filesystem::path folder;
};

}  // namespace weightcast::checkpoint
