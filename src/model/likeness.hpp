// Decides whether a config describes exactly the tensors of a built-in family.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "weightcast/family.hpp"

namespace weightcast::model {

/// What is known of a model type that is not itself a built-in family.
struct Kinship {
  std::string_view family;  ///< the one whose tensors it has, or empty
  bool is_alias = false;    ///< whether it also computes as that family does
};

[[nodiscard]] Kinship find_kinship(const Config& config);

/// The family's defaults, and over them those of the config's type, if that is a known relative.
[[nodiscard]] std::string defaults_for(const Config& config, const Family& family);

/// Returns why the config does not prove that the model is built like the family, or nothing if it
/// does. `json` is the text that `config` was made from.
[[nodiscard]] std::optional<std::string> find_unlikeness(std::string_view json,
                                                         const Config& config,
                                                         const Family& family);

/// For a config of the family's own type: a field for which vLLM builds tensors that neither
/// transformers nor the family has.
[[nodiscard]] std::optional<std::string> find_extension(const Config& config, const Family& family);

}  // namespace weightcast::model
