// What follows from a parameter's tensors and layout alone: its checks, and its place in a
// manifest.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/name_set.hpp"
#include "layout/quantiser.hpp"
#include "plan/manifest.hpp"
#include "receiver/feeds.hpp"
#include "weightcast/dense_cause.hpp"

namespace weightcast::receiver {

/// Throws UsageError for a parameter that is inconsistent.
void check_parameter(const Parameter& parameter);

[[nodiscard]] std::int64_t canonical_bytes(const Parameter& parameter);
/// Whether a cast or the layout prevents reading back the bytes that arrived.
[[nodiscard]] bool is_lossy(const Parameter& parameter);
/// Why no delta can patch the parameter, if none can. The plan decides for each of its feeds.
[[nodiscard]] std::optional<DenseCause> dense_cause_of(const Parameter& parameter);

/// Calls `visit` with each part that does not come from a feed, and the index of its canonical
/// tensor.
void for_each_ordinary_part(auto& parameter, const auto& visit) {
  if (layouts::encoding_of(parameter)) {
    return;
  }
  for (plan::Index canonical = 0; canonical < parameter.canonical.size(); ++canonical) {
    for (auto& part : parameter.canonical[canonical].parts) {
      if (!part.derived) {
        visit(part, canonical);
      }
    }
  }
}

/// Adds a parameter and its parts to a manifest. Its runtime tensors are not looked at.
void describe(const Parameter& parameter, const NameSet& frozen, plan::Manifest& manifest);
void describe(const Parameter& parameter, const std::vector<Feed>& feeds, const NameSet& frozen,
              plan::Manifest& manifest);

}  // namespace weightcast::receiver
