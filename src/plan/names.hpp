// Finds out why two lists of tensor names differ.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weightcast::plan {

/// What the explanation calls the owner of each list.
struct Owners {
  std::string_view offering = "the trainer";
  std::string_view wanting = "the engine";
};

/// The cause and its remedy, as one sentence with neither a capital nor a full stop. There is none
/// if the lists agree, or differ in no known way. Give all the names, including those that match.
[[nodiscard]] std::optional<std::string> explain_names(const std::vector<std::string>& offered,
                                                       const std::vector<std::string>& wanted,
                                                       const Owners& owners = {});

}  // namespace weightcast::plan
