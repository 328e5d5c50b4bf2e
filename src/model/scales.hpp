// Which weights of a catalog are quantised, and where their scales lie.
#pragma once

#include <vector>

#include "model/catalog.hpp"

namespace weightcast::model {

/// Quantises the projections that the scheme's lists select, or sets `Catalog::doubt`.
void quantise_as_configured(Catalog& catalog);

// These put each scale directly after its weight.

[[nodiscard]] std::vector<TensorSpec> with_scales(const Catalog& catalog);
/// A local scale has the blocks that each part of its weight touches, in the parts' order.
[[nodiscard]] std::vector<LocalTensor> with_scales(const Catalog& catalog,
                                                   std::vector<LocalTensor> weights);

}  // namespace weightcast::model
