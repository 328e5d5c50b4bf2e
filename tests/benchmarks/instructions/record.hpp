// Prints a launch, and what it does to memory on the host, for count.py to repeat in machine code.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "base/mix.hpp"
#include "support/grid.hpp"

namespace weightcast::benchmark {

using Region = std::span<const std::byte>;

struct Launch {
  std::string name;  ///< Adjacent launches of one name are counted together.
  std::int64_t elements;
  std::int64_t copied_bytes;    ///< of the device copy with which the launch is compared
  std::vector<Region> regions;  ///< all the memory that the kernel may touch
};

inline std::string hex_of(Region bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const std::byte byte : bytes) {
    hex += kDigits[std::to_integer<unsigned>(byte) / 16];
    hex += kDigits[std::to_integer<unsigned>(byte) % 16];
  }
  return hex;
}

/// Runs the kernel on the host, and prints one line of JSON.
template <typename Kernel>
void record(const Launch& launch, const Kernel& kernel) {
  const std::unique_ptr<char, void (*)(void*)> type(
      abi::__cxa_demangle(typeid(Kernel).name(), nullptr, nullptr, nullptr), std::free);
  nlohmann::json line{{"name", launch.name},
                      {"elements", launch.elements},
                      {"copied_bytes", launch.copied_bytes},
                      {"kernel", type.get()},
                      {"blocks", kernel.blocks()},
                      {"argument", hex_of(std::as_bytes(std::span(&kernel, 1)))}};
  for (const Region region : launch.regions) {
    line["addresses"].push_back(reinterpret_cast<std::uintptr_t>(region.data()));
    line["before"].push_back(hex_of(region));
  }
  test::run_grid(kernel);
  for (const Region region : launch.regions) {
    line["after"].push_back(hex_of(region));
  }
  std::cout << line << '\n';
}

/// Finite numbers in any format, aligned as a GPU's allocations are.
class RandomBytes {
 public:
  RandomBytes(std::size_t size, std::uint64_t seed) : storage_(size + kAlignment) {
    void* start = storage_.data();
    std::size_t room = storage_.size();
    bytes_ = {static_cast<std::byte*>(std::align(kAlignment, size, start, room)), size};
    for (std::size_t i = 0; i < size; ++i) {
      bytes_[i] = static_cast<std::byte>(mix((seed << 32U) + i) & 0xBFU);
    }
  }
  RandomBytes(const RandomBytes&) = delete;
  RandomBytes& operator=(const RandomBytes&) = delete;

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] Region region() const { return bytes_; }

 private:
  static constexpr std::size_t kAlignment = 256;
  std::vector<std::byte> storage_;
  std::span<std::byte> bytes_;
};

}  // namespace weightcast::benchmark
