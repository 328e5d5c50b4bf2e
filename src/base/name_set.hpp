#pragma once

#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace weightcast {

/// Whether `pattern` is the whole of `name`, given that `*` stands for any text.
[[nodiscard]] bool matches(std::string_view pattern, std::string_view name);

/// The names that match any of some patterns. Patterns without a `*` do not slow a look-up down.
class NameSet {
 public:
  explicit NameSet(const std::vector<std::string>& patterns);

  [[nodiscard]] bool contains(const std::string& name) const;

 private:
  std::unordered_set<std::string> exact_;
  std::vector<std::string> wild_;
};

}  // namespace weightcast
