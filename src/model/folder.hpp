// The files beside a model's weights.
#pragma once

#include <filesystem>
#include <string>

#include "weightcast/family.hpp"

namespace weightcast::model {

inline constexpr const char* kConfigName = "config.json";

/// Reads one byte past the limit at most, which is enough for Config to refuse the file.
[[nodiscard]] std::string read_config(const std::filesystem::path& path);

[[nodiscard]] bool has_weights(const std::filesystem::path& folder);

/// Throws ModelError if another file declares a quantisation, and `config` does not.
void check_side_files(const std::filesystem::path& folder, const Config& config);

}  // namespace weightcast::model
