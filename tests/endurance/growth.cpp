#include "endurance/growth.hpp"

#include <malloc.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "support/footprint.hpp"

namespace weightcast::test {
namespace {

/// Allocated and not yet freed, by all threads. Unlike resident memory, it shows a few bytes.
std::int64_t heap_in_use() {
#ifdef __SANITIZE_ADDRESS__
  return __sanitizer_get_current_allocated_bytes();
#else
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
#endif
}

struct Gauge {
  const char* name;
  std::int64_t allowance;
  /// So much of one rise is not counted: Open MPI may grow a free list by 56 KiB at any time.
  std::int64_t once = 0;
};

constexpr Version kCompared = kUpdates - 2 * kCycle;
constexpr auto kGauges = std::to_array<Gauge>({
    {"heap bytes", 64 * kCompared, 64 << 10},
    {"resident bytes", 4 << 20},
    {"shared segments", 0},
    {"descriptors", 0},
    {"threads", 0},
});

using Readings = std::array<std::int64_t, kGauges.size()>;

Readings read_gauges() {
  const Footprint now = Footprint::now();
  return {heap_in_use(), now.resident_bytes, now.segments, now.descriptors, now.threads};
}

}  // namespace

testing::AssertionResult stays_flat(const std::function<void(Version)>& update) {
  // Messages and threads of an update may outlast it a little, so take a cycle's lowest readings.
  std::array<Readings, kUpdates / kCycle> lowest{};
  for (Version version = 1; Readings& cycle : lowest) {
    cycle.fill(INT64_MAX);
    for (const Version end = version + kCycle; version < end; ++version) {
      update(version);
      if (version % 10 == 3) {
        std::ranges::transform(cycle, read_gauges(), cycle.begin(), std::ranges::min);
      }
    }
  }

  std::string excess;
  for (std::size_t index = 0; const Gauge& gauge : kGauges) {
    const std::int64_t growth = lowest.back()[index] - lowest[1][index];
    std::int64_t steepest = 0;
    for (std::size_t cycle = 2; cycle < lowest.size(); ++cycle) {
      steepest = std::max(steepest, lowest[cycle][index] - lowest[cycle - 1][index]);
    }
    if (growth - std::min(steepest, gauge.once) > gauge.allowance) {
      excess += text(gauge.name, " grew by ", growth, " in ", kCompared, " updates. ");
    }
    ++index;
  }
  return excess.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << excess;
}

}  // namespace weightcast::test
