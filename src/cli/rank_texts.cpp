#include "cli/rank_texts.hpp"

#include <ranges>
#include <string_view>

#include "base/text.hpp"
#include "cli/values.hpp"

namespace weightcast::cli {

std::vector<std::pair<std::string, std::vector<int>>> group_ranks(const TextsByRank& texts) {
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  std::map<std::string_view, std::size_t> places;
  for (const auto& [rank, what] : texts) {
    const auto [place, is_new] = places.emplace(what, groups.size());
    if (is_new) {
      groups.push_back({what, {}});
    }
    groups[place->second].second.push_back(rank);
  }
  return groups;
}

std::optional<std::string> describe_differences(const TextsByRank& texts) {
  constexpr std::size_t kMostShown = 3;
  const auto groups = group_ranks(texts);
  if (groups.size() <= 1) {
    return std::nullopt;
  }
  std::vector<std::string> differences;
  for (const auto& [value, ranks] : groups | std::views::take(kMostShown)) {
    differences.push_back(text(value, " on ", format_numbers("rank", ranks)));
  }
  if (groups.size() > kMostShown) {
    differences.push_back(text("and ", groups.size() - kMostShown, " more"));
  }
  return join(differences, "; ");
}

}  // namespace weightcast::cli
