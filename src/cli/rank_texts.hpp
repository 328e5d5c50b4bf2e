// Groups ranks by a text that each has, so that a message stays short for a thousand ranks.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace weightcast::cli {

using TextsByRank = std::map<int, std::string>;

/// The ranks that have each text, in order of the first of them.
[[nodiscard]] std::vector<std::pair<std::string, std::vector<int>>> group_ranks(
    const TextsByRank& texts);

/// "1 on ranks 0, 2; 2 on rank 1", or nothing if all ranks have the same.
[[nodiscard]] std::optional<std::string> describe_differences(const TextsByRank& texts);

}  // namespace weightcast::cli
