// The folders that `--model` names.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/flags.hpp"
#include "weightcast/checkpoint.hpp"
#include "weightcast/model.hpp"

namespace weightcast::cli {

/// Opens the folder's weights, checks them against the model, and gives it their dtypes.
[[nodiscard]] Checkpoint adopt_checkpoint(Model& model, const std::filesystem::path& folder);

/// Prints a note for each name in `--layout` that applies to none of the model's tensors.
void note_unused_layouts(const Model& model, const std::string& layouts);

/// Every version of one model.
struct Models {
  Model model;
  std::vector<Checkpoint> checkpoints;  ///< one for each folder, or none with `--random`
  std::vector<Setting> settings;        ///< equal on ranks whose folders hold the same

  /// Checks every folder, and that they all have the same tensors.
  [[nodiscard]] static Models open(const Flags& flags);
};

}  // namespace weightcast::cli
