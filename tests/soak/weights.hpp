// The soak's model, whose every word depends on its version and its place.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>

#include <cstdint>
#include <string>
#include <vector>

#include "weightcast/options.hpp"
#include "weightcast/shard.hpp"

namespace weightcast::soak {

inline constexpr std::int64_t kTensors = 5;
inline constexpr std::int64_t kWords = std::int64_t{1} << 16;  ///< of each tensor

/// One rank's equal part of every tensor.
class Weights {
 public:
  Weights(int rank, int size) {
    const std::int64_t words = kWords / size;
    for (std::int64_t tensor = 0; tensor < kTensors; ++tensor) {
      shards_.push_back({.name = "weight" + std::to_string(tensor),
                         .shape = {kWords},
                         .offset = {rank * words},
                         .view = at::zeros({words}, at::kInt)});
    }
  }

  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }

  void fill(Version version) const {
    visit(version, [](std::uint32_t& word, std::uint32_t right) { word = right; });
  }

  [[nodiscard]] int count_wrong(Version version) const {
    int wrong = 0;
    visit(version,
          [&](std::uint32_t word, std::uint32_t right) { wrong += word != right ? 1 : 0; });
    return wrong;
  }

 private:
  void visit(Version version, const auto& visitor) const {
    // Both factors are odd, so two versions differ in every word, and no two places are alike.
    const std::uint32_t shift = static_cast<std::uint32_t>(version) * 0x85EBCA6BU;
    for (std::int64_t tensor = 0; tensor < kTensors; ++tensor) {
      const Shard& shard = shards_[tensor];
      auto* words = static_cast<std::uint32_t*>(shard.view.data_ptr());
      const auto first = static_cast<std::uint32_t>(1 + (tensor * kWords) + shard.offset[0]);
      const auto count = static_cast<std::uint32_t>(shard.view.numel());
      for (std::uint32_t i = 0; i < count; ++i) {
        visitor(words[i], ((first + i) * 0x9E3779B1U) + shift);
      }
    }
  }

  std::vector<Shard> shards_;
};

}  // namespace weightcast::soak
