// The binary form of manifests and control messages.
//
// A struct takes part by having a `fields(Is<T> auto&)` that ties its members, and an enumeration
// by having a `last_enumerator(T)`. A struct of plain numbers that comes by the thousand has an
// `is_flat(const T*)` instead, and a vector of it is copied whole. All three are found by
// argument-dependent lookup.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/bytes.hpp"
#include "base/failure.hpp"
#include "weightcast/dense_cause.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast {

static_assert(std::endian::native == std::endian::little);

/// Matches `T` and `const T`.
template <typename Candidate, typename T>
concept Is = std::same_as<std::remove_const_t<Candidate>, T>;

template <typename T>
concept Number = std::is_arithmetic_v<T> && !std::same_as<T, bool>;
template <typename T>
concept Enumeration = std::is_enum_v<T>;
template <typename T>
concept Record = requires(T& record) { fields(record); };

template <typename T>
concept Flat = std::has_unique_object_representations_v<T> && is_flat(static_cast<T*>(nullptr));

constexpr DType last_enumerator(DType /*unused*/) { return DType::float64; }
constexpr DenseCause last_enumerator(DenseCause /*unused*/) { return DenseCause::many_changes; }
auto fields(Is<Box> auto& box) { return std::tie(box.offset, box.extent); }
auto fields(Is<TensorSpec> auto& spec) { return std::tie(spec.name, spec.dtype, spec.shape); }

class Encoder {
 public:
  void put(Number auto number) { append(&number, sizeof number); }
  void put(bool flag) { put(static_cast<std::uint8_t>(flag)); }
  void put(Enumeration auto value) { put(static_cast<std::uint8_t>(value)); }
  void put(const std::string& string) { put_flat(string); }
  void put(const Bytes& bytes) { put_flat(bytes); }
  void put(const Shape& shape) { put_each(shape); }
  template <typename T>
  void put(const std::vector<T>& items) {
    put_each(items);
  }
  template <Flat T>
  void put(const std::vector<T>& items) {
    put_flat(std::as_bytes(std::span(items)));
  }
  template <typename Key, typename T>
  void put(const std::map<Key, T>& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const auto& [key, item] : items) {
      put(key);
      put(item);
    }
  }
  template <typename T>
  void put(const std::optional<T>& maybe) {
    put(maybe.has_value());
    if (maybe) {
      put(*maybe);
    }
  }
  template <typename... Ts>
  void put(const std::variant<Ts...>& choice) {
    put(static_cast<std::uint8_t>(choice.index()));
    std::visit([&](const auto& chosen) { put(chosen); }, choice);
  }
  void put(const Record auto& record) {
    std::apply([&](const auto&... field) { (put(field), ...); }, fields(record));
  }

  [[nodiscard]] Bytes take() && { return std::move(bytes_); }

 private:
  void append(const void* data, std::size_t size) {
    const auto* first = static_cast<const std::byte*>(data);
    bytes_.insert(bytes_.end(), first, first + size);
  }
  void put_flat(const auto& sequence) {
    put(static_cast<std::uint32_t>(sequence.size()));
    append(sequence.data(), sequence.size());
  }
  void put_each(const auto& sequence) {
    put(static_cast<std::uint32_t>(sequence.size()));
    for (const auto& item : sequence) {
      put(item);
    }
  }

  Bytes bytes_;
};

/// Checks every length and enumerator, and allocates only for bytes that are there.
class Decoder {
 public:
  explicit Decoder(std::span<const std::byte> bytes) : rest_(bytes) {}

  void get(Number auto& number) { std::memcpy(&number, take(sizeof number).data(), sizeof number); }
  void get(bool& flag) { flag = choice_below(2) == 1; }
  template <Enumeration T>
  void get(T& value) {
    value = static_cast<T>(choice_below(static_cast<std::size_t>(last_enumerator(T{})) + 1));
  }
  void get(std::string& string) {
    const auto bytes = take(next<std::uint32_t>());
    string.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  void get(Bytes& bytes) {
    const auto taken = take(next<std::uint32_t>());
    bytes.assign(taken.begin(), taken.end());
  }
  void get(Shape& shape) {
    const auto dims = next<std::uint32_t>();
    require(dims <= kMaxDims);
    while (shape.size() < dims) {
      shape.push_back(next<std::int64_t>());
    }
  }
  template <typename T>
  void get(std::vector<T>& items) {
    for (auto left = next<std::uint32_t>(); left > 0; --left) {
      items.push_back(next<T>());
    }
  }
  template <Flat T>
  void get(std::vector<T>& items) {
    const auto bytes = take(next<std::uint32_t>());
    require(bytes.size() % sizeof(T) == 0);
    items.resize(bytes.size() / sizeof(T));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(items)).begin());
  }
  template <typename Key, typename T>
  void get(std::map<Key, T>& items) {
    for (auto left = next<std::uint32_t>(); left > 0; --left) {
      const Key key = next<Key>();
      require(items.empty() || items.rbegin()->first < key);
      items.emplace_hint(items.end(), key, next<T>());
    }
  }
  template <typename T>
  void get(std::optional<T>& maybe) {
    if (next<bool>()) {
      maybe = next<T>();
    } else {
      maybe.reset();  // a field may have a value by default
    }
  }
  template <typename... Ts>
  void get(std::variant<Ts...>& choice) {
    const std::size_t chosen = choice_below(sizeof...(Ts));
    std::size_t index = 0;
    ((index++ == chosen ? void(choice = next<Ts>()) : void()), ...);
  }
  void get(Record auto& record) {
    std::apply([&](auto&... field) { (get(field), ...); }, fields(record));
  }

  template <typename T>
  [[nodiscard]] T next() {
    T value{};
    get(value);
    return value;
  }
  void finish() const { require(rest_.empty()); }

 private:
  static void require(bool well_formed) {
    if (!well_formed) {
      throw Failure("a control message is malformed; check that all ranks run one release");
    }
  }
  std::span<const std::byte> take(std::size_t size) {
    require(size <= rest_.size());
    const auto taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }
  std::size_t choice_below(std::size_t limit) {
    const auto choice = next<std::uint8_t>();
    require(choice < limit);
    return choice;
  }

  std::span<const std::byte> rest_;
};

[[nodiscard]] Bytes encode(const auto& value) {
  Encoder encoder;
  encoder.put(value);
  return std::move(encoder).take();
}

/// Throws a Failure unless `bytes` are exactly one `T`.
template <typename T>
[[nodiscard]] T decode(std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  T value = decoder.next<T>();
  decoder.finish();
  return value;
}

}  // namespace weightcast
