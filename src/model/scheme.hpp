// How a checkpoint is quantised, as its `quantization_config` says.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/family.hpp"

namespace weightcast::model {

inline constexpr DType kCodes = DType::float8_e4m3fn;

/// Weights are `kCodes`, and each block of one has a scale that multiplies it.
struct Scheme {
  std::string suffix;  ///< what a scale's name adds to its weight's
  std::int64_t block_rows = 1;
  std::optional<std::int64_t> block_columns = std::nullopt;  ///< absent for whole rows
  DType scale_dtype = DType::float32;  ///< until a checkpoint gives the real one

  /// The modules that the config includes and leaves out, as it spells them.
  std::vector<std::string> targets = {};
  std::vector<std::string> exclusions = {};

  [[nodiscard]] Shape block(const TensorSpec& weight) const;
  /// The blocks that a box of the weight touches.
  [[nodiscard]] Box blocks_of(const TensorSpec& weight, const Box& box) const;
  [[nodiscard]] TensorSpec scale_of(const TensorSpec& weight) const;
};

/// Throws ModelError with `finding`, and names the schemes that are supported.
[[noreturn]] void refuse_quantisation(const Config& config, std::string_view finding);

/// Nothing for a model that is not quantised, and ModelError for a scheme that is not supported.
[[nodiscard]] std::optional<Scheme> read_scheme(const Config& config, DType model_dtype);

}  // namespace weightcast::model
