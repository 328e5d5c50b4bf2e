// Changes one field of anything that the codec can carry. Changes to raw bytes seldom leave an
// input that decodes, and so seldom reach the code behind the decoder.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>

#include "base/codec.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace weightcast::fuzz {

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }

  /// Every number, string and container within `value` is as likely as any other.
  void mutate(auto& value) {
    seen_ = 0;
    chosen_ = std::numeric_limits<std::size_t>::max();
    walk(value);
    chosen_ = below(seen_);
    seen_ = 0;
    walk(value);
  }

 private:
  bool is_chosen() { return seen_++ == chosen_; }

  template <Number T>
  void walk(T& number) {
    if (!is_chosen()) {
      return;
    }
    using Limits = std::numeric_limits<T>;
    const std::array edges{Limits::lowest(), Limits::max(), Limits::quiet_NaN(),
                           static_cast<T>(-1)};
    switch (below(3)) {
      case 0:
        number = edges[below(edges.size())];
        break;
      case 1:
        LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(&number), sizeof number, sizeof number);
        break;
      default:
        number = static_cast<T>(below(9));
    }
  }
  void walk(bool& flag) { flag = flag != is_chosen(); }
  template <Enumeration T>
  void walk(T& value) {
    if (is_chosen()) {
      value = static_cast<T>(below(static_cast<std::size_t>(last_enumerator(T{})) + 1));
    }
  }
  void walk(std::string& string) { walk_flat(string); }
  void walk(Bytes& bytes) { walk_flat(bytes); }
  void walk(Shape& shape) {
    std::vector<std::int64_t> sizes(shape.begin(), shape.end());
    walk(sizes);
    shape = std::span(sizes).first(std::min(sizes.size(), kMaxDims));
  }
  template <typename T>
  void walk(std::vector<T>& items) {
    for (T& item : items) {
      if (is_chosen()) {
        rearrange(items, &item - items.data());
        return;
      }
      walk(item);
    }
    if (is_chosen()) {
      items.emplace_back();
    }
  }
  template <typename Key, typename T>
  void walk(std::map<Key, T>& items) {
    for (auto it = items.begin(); it != items.end(); ++it) {
      Key key = it->first;
      walk(key);
      if (key != it->first) {
        items.insert_or_assign(key, it->second);
        if (below(2) == 0) {
          items.erase(it);
        }
        return;
      }
      walk(it->second);
    }
    if (is_chosen()) {
      items.try_emplace(Key{});
    }
  }
  template <typename T>
  void walk(std::optional<T>& maybe) {
    if (is_chosen()) {
      maybe = maybe ? std::nullopt : std::optional(T{});
    } else if (maybe) {
      walk(*maybe);
    }
  }
  template <typename... Ts>
  void walk(std::variant<Ts...>& choice) {
    if (is_chosen()) {
      choice = std::array{std::variant<Ts...>(Ts{})...}[below(sizeof...(Ts))];
    } else {
      std::visit([&](auto& held) { walk(held); }, choice);
    }
  }
  void walk(Flat auto& numbers) {
    if (is_chosen()) {
      std::as_writable_bytes(std::span(&numbers, 1))[below(sizeof numbers)] ^= std::byte{1};
    }
  }
  void walk(Record auto& record) {
    std::apply([&](auto&... field) { (walk(field), ...); }, fields(record));
  }

  void walk_flat(auto& sequence) {
    if (is_chosen()) {
      const std::size_t size = sequence.size();
      sequence.resize(size + 64);
      sequence.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(sequence.data()), size,
                                       sequence.size()));
    }
  }

  /// Removes, repeats or moves one item.
  template <typename T>
  void rearrange(std::vector<T>& items, std::ptrdiff_t at) {
    T item = items[at];
    const std::size_t how = below(3);
    if (how != 0) {
      items.erase(items.begin() + at);
    }
    if (how != 1) {
      items.insert(items.begin() + below(items.size() + 1), std::move(item));
    }
  }

  std::minstd_rand random_;
  std::size_t seen_ = 0;
  std::size_t chosen_ = 0;
};

}  // namespace weightcast::fuzz
