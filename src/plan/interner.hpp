// Deduplicates values, so that a plan can refer to each by a small index.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "plan/manifest.hpp"

namespace weightcast::plan {

/// Numbers distinct values in the order first seen. A million shards have a few hundred boxes and
/// sets of ranks between them.
template <typename T>
class Interner {
 public:
  Interner() = default;
  Interner(Interner&&) noexcept = default;
  Interner& operator=(Interner&&) noexcept = default;
  ~Interner() = default;

  Index intern(const T& value) {
    const auto [found, added] = indices_.try_emplace(value, static_cast<Index>(values_.size()));
    if (added) {
      values_.push_back(&found->first);
    }
    return found->second;
  }

  const T& operator[](Index index) const { return *values_[index]; }

 private:
  struct Hash {
    static std::size_t of_numbers(const auto& numbers) {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(numbers.data()),
                                            numbers.size() * sizeof(*numbers.data())});
    }
    std::size_t operator()(const std::vector<Index>& list) const { return of_numbers(list); }
    std::size_t operator()(const Box& box) const {
      return (of_numbers(box.offset) * 31) + of_numbers(box.extent);
    }
  };

  std::unordered_map<T, Index, Hash> indices_;
  std::vector<const T*> values_;  // the keys of `indices_`
};

}  // namespace weightcast::plan
