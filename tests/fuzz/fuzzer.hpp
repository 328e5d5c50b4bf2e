// What each fuzzer defines, and what it may use.
#pragma once

#include <source_location>
#include <span>
#include <vector>

#include "base/bytes.hpp"
#include "fuzz/mutator.hpp"

namespace weightcast::fuzz {

struct Target {
  /// Sound inputs to start from. `run` must accept each.
  std::vector<Bytes> seeds;
  /// Returns false if the input is refused with the error that is due. Any exception is a finding.
  bool (*run)(std::span<const std::byte> input);
  /// Throws a Failure if the input does not decode.
  Bytes (*mutate)(std::span<const std::byte> input, Mutator& mutator);
};

/// Each program has its own.
[[nodiscard]] Target make_target();

/// Reports the present input as a finding unless `holds` is true.
void require(bool holds, std::source_location where = std::source_location::current());

/// A target whose inputs are encodings of `Input`. All that decodes must encode to the same bytes.
template <typename Input, bool (*Run)(const Input&)>
[[nodiscard]] Target target_of(const std::vector<Input>& seeds) {
  Target target;
  for (const Input& seed : seeds) {
    target.seeds.push_back(encode(seed));
  }
  target.run = [](std::span<const std::byte> bytes) {
    Input input;
    try {
      input = decode<Input>(bytes);
    } catch (const Failure&) {
      return false;
    }
    require(std::ranges::equal(encode(input), bytes));
    return Run(input);
  };
  target.mutate = [](std::span<const std::byte> bytes, Mutator& mutator) {
    auto input = decode<Input>(bytes);
    mutator.mutate(input);
    return encode(input);
  };
  return target;
}

}  // namespace weightcast::fuzz
