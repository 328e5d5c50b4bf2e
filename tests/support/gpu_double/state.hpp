// What the double's halves share: rules, injected faults and memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/text.hpp"
#include "device/device.hpp"
#include "support/gpu_double/control.hpp"

namespace weightcast::test::gpu_double {

void fail_test(const std::string& rule);

/// Fails the running test unless `kept`, which it returns.
bool require(bool kept, const auto&... rule) {
  if (!kept) {
    fail_test(text(rule...));
  }
  return kept;
}

/// Counts a call, and returns the code that a test has injected for it.
std::optional<int> enter(const std::string& function);

/// The same, for a function that acts on the current GPU.
std::optional<int> enter_on_gpu(const std::string& function);

/// Shows the bytes to the test's tap, if it has one.
void note_arrival(std::span<std::byte> bytes);

/// This thread's.
[[nodiscard]] int& current_gpu();

/// Equal on two ranks only if they share a GPU.
[[nodiscard]] std::int64_t gpu_serial();

/// Memory that the GPU can reach. It is known for as long as somebody holds its Region.
struct Region {
  const std::byte* start;
  std::size_t bytes;
  device::Memory memory;
  std::shared_ptr<void> owner;
  /// Each unfinished NCCL operation on the region has a copy.
  std::shared_ptr<void> loan = std::make_shared<std::shared_ptr<void>>(owner);
};

[[nodiscard]] std::shared_ptr<Region> add_region(Region region);
/// The region that holds all of those bytes, or null.
[[nodiscard]] std::shared_ptr<Region> find_region(const void* start, std::size_t bytes);
[[nodiscard]] bool on_gpu(const void* start, std::size_t bytes);

/// After each test: checks that no group or communicator is left open.
void settle_nccl();
/// After each test: puts the knobs back.
void reset_knobs();

}  // namespace weightcast::test::gpu_double
