// The layouts that engines use. docs/layouts.md gives their formulas.
#pragma once

#include <memory>
#include <string_view>

#include "weightcast/layout.hpp"

namespace weightcast {

/// The last two dimensions are exchanged, as vllm-ascend keeps its experts.
[[nodiscard]] std::shared_ptr<const Layout> transposed_layout();

/// The rule for a comma-separated list of built-in names. Throws UsageError for an unknown name, or
/// a pair that has no meaning.
[[nodiscard]] LayoutRule layout_rule(std::string_view names);

}  // namespace weightcast
