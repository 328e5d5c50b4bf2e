#include "base/name_set.hpp"

#include <algorithm>

namespace weightcast {

bool matches(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) {
    return pattern == name;
  }
  if (!name.starts_with(pattern.substr(0, star))) {
    return false;
  }
  name.remove_prefix(star);
  pattern.remove_prefix(star + 1);
  // Take the earliest match of the text between two stars, which leaves the most of the name for
  // the rest of the pattern.
  while ((star = pattern.find('*')) != std::string_view::npos) {
    const std::size_t found = name.find(pattern.substr(0, star));
    if (found == std::string_view::npos) {
      return false;
    }
    name.remove_prefix(found + star);
    pattern.remove_prefix(star + 1);
  }
  return name.ends_with(pattern);
}

NameSet::NameSet(const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    if (pattern.find('*') == std::string::npos) {
      exact_.insert(pattern);
    } else {
      wild_.push_back(pattern);
    }
  }
}

bool NameSet::contains(const std::string& name) const {
  return exact_.contains(name) ||
         std::ranges::any_of(wild_, [&](const auto& pattern) { return matches(pattern, name); });
}

}  // namespace weightcast
