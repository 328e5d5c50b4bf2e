// Whether a process grows as it takes one update after another.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "weightcast/options.hpp"

namespace weightcast::test {

inline constexpr Version kUpdates = 1000;
/// Whatever `update` does must recur within this many versions.
inline constexpr Version kCycle = 100;

/// Calls `update` with each version up to `kUpdates`, and compares the last cycle with the second.
[[nodiscard]] testing::AssertionResult stays_flat(const std::function<void(Version)>& update);

}  // namespace weightcast::test
