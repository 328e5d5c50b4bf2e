#include "receiver/description.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "binding/binding.hpp"
#include "layout/mla.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::receiver {
namespace {

/// Whether `check()` cannot read the canonical tensors back, or run the layout on a shadow copy.
bool is_opaque(const Layout& layout) {
  return (!layout.invertible() && !layout.in_place()) || !layout.stageable();
}

/// The two layouts of stored FP8 weights are not invertible only because codes and scales must be
/// written together, as a delta writes them.
bool gives_back_what_arrived(const std::shared_ptr<const Layout>& layout) {
  return (layout->invertible() && layout->stageable()) || layout == stored_fp8_layout() ||
         layouts::is_mla(*layout);
}

bool has_part(const Parameter& parameter, const auto& is_such) {
  return std::ranges::any_of(parameter.canonical, [&](const LocalTensor& tensor) {
    return std::ranges::any_of(tensor.parts,
                               [&](const Part& part) { return is_such(tensor, part); });
  });
}

bool is_cast(const LocalTensor& tensor, const Part& part) {
  return part.tensor.dtype != tensor.spec.dtype;
}

bool is_derived(const LocalTensor& /*tensor*/, const Part& part) { return part.derived != nullptr; }

std::int64_t open_bytes_of(const Parameter& parameter) {
  const bool lands_in_place =
      parameter.layout->in_place() && std::ranges::none_of(parameter.runtime, is_foreign);
  return lands_in_place ? 0 : canonical_bytes(parameter);
}

}  // namespace

void check_parameter(const Parameter& parameter) {
  if (!parameter.layout) {
    throw UsageError(text(parameter.name, " has no layout; use plain_layout()"));
  }
  for (const LocalTensor& tensor : parameter.canonical) {
    plan::check_tiling(tensor);
    for (const Part& part : tensor.parts) {
      check_cast(part.tensor, tensor.spec.dtype);
      if (part.derived) {
        check_derived(part);
      }
    }
  }
  const std::vector<TensorSpec> specs = parameter.layout->runtime_specs(parameter.canonical);
  if (specs.size() != parameter.runtime.size()) {
    throw UsageError(text(parameter.name, " has ", parameter.runtime.size(),
                          " runtime tensors, but its layout's runtime_specs() lists ",
                          specs.size()));
  }
  for (std::size_t i = 0; i < specs.size(); ++i) {
    check_spec(specs[i], parameter.runtime[i]);
  }
}

bool is_lossy(const Parameter& parameter) {
  return is_opaque(*parameter.layout) || has_part(parameter, is_cast) ||
         has_part(parameter, is_derived);
}

std::optional<DenseCause> dense_cause_of(const Parameter& parameter) {
  if (layouts::encoding_of(parameter)) {
    return std::nullopt;  // codes and scales arrive, and every built-in layout keeps those
  }
  if (layouts::split_of(*parameter.layout)) {
    return DenseCause::quantised;
  }
  if (!gives_back_what_arrived(parameter.layout)) {
    return DenseCause::layout;
  }
  return has_part(parameter, is_cast) ? std::optional(DenseCause::cast) : std::nullopt;
}

std::int64_t canonical_bytes(const Parameter& parameter) {
  std::int64_t bytes = 0;
  for (const LocalTensor& tensor : parameter.canonical) {
    bytes += tensor.spec.bytes();
  }
  return bytes;
}

void describe(const Parameter& parameter, const std::vector<Feed>& feeds, const NameSet& frozen,
              plan::Manifest& manifest) {
  const auto index = static_cast<plan::Index>(manifest.parameters.size());
  const auto add = [&](const Part& part, DType held) {
    manifest.entries.push_back({part.tensor, part.box, index, frozen.contains(part.tensor.name),
                                held == part.tensor.dtype ? std::nullopt : std::optional(held)});
  };
  for_each_ordinary_part(parameter, [&](const Part& part, plan::Index canonical) {
    add(part, parameter.canonical[canonical].spec.dtype);
  });
  for (const Feed& feed : feeds) {
    add(feed.floats, feed.derivation.recipe.encoding.dtype);
    manifest.entries.back().derivation = feed.derivation;
  }
  const std::int64_t open_bytes = layouts::encoding_of(parameter)
                                      ? open_bytes_of(layouts::prequantised(parameter))
                                      : open_bytes_of(parameter);
  manifest.parameters.push_back(
      {parameter.name, open_bytes, parameter.layout->invertible(), dense_cause_of(parameter)});
}

void describe(const Parameter& parameter, const NameSet& frozen, plan::Manifest& manifest) {
  describe(parameter, feeds_of(parameter), frozen, manifest);
}

}  // namespace weightcast::receiver
