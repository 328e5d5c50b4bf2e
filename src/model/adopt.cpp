#include <algorithm>
#include <charconv>
#include <set>
#include <unordered_map>

#include "base/text.hpp"
#include "model/catalog.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model {
namespace {

using Names = std::vector<std::string>;

bool in_ignored_layer(const Catalog& catalog, std::string_view name) {
  if (!name.starts_with(kLayers)) {
    return false;
  }
  std::int64_t layer = -1;
  std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), layer);
  const std::int64_t layers = catalog.layer_count().value;
  return layer >= layers && layer - layers < catalog.ignored_layers &&
         name.starts_with(layer_prefix(kLayers, layer));
}

bool is_harmless(const Catalog& catalog, std::string_view name) {
  return in_ignored_layer(catalog, name) ||
         std::ranges::any_of(catalog.ignored_suffixes,
                             [name](const std::string& suffix) { return name.ends_with(suffix); });
}

/// Says how a fused tensor's parts differ in dtype, or is empty if they agree. Parts that the
/// checkpoint lacks do not count.
std::string mixed_dtypes(const Catalog& catalog, Section section, const Fusion& fusion,
                         const std::set<std::string_view>& missing) {
  const TensorSpec* first = nullptr;
  for (const Member& member : fusion.members) {
    for (std::int64_t i = 0; i < (fusion.of_experts() ? catalog.experts.value : 1); ++i) {
      const TensorSpec& part = catalog.tensor(section, member, i);
      if (missing.contains(part.name)) {
        continue;
      }
      if (first == nullptr) {
        first = &part;
      } else if (part.dtype != first->dtype) {
        return text(part.name, " (", part.dtype, ") with ", first->name, " (", first->dtype, ")");
      }
    }
  }
  return {};
}

Names mixed_fusions(const Catalog& catalog, const Names& missing_names) {
  const std::set<std::string_view> missing(missing_names.begin(), missing_names.end());
  std::vector<Section> sections = catalog.layers;
  sections.insert(sections.end(), {catalog.first_stage, catalog.last_stage});
  std::set<std::string> found;  // the two sides mostly fuse the same parts
  for (const Section section : sections) {
    const Pattern& pattern = catalog.pattern(section);
    for (const auto* side : {&pattern.megatron, &pattern.vllm}) {
      for (const Fusion& fusion : *side) {
        found.insert(mixed_dtypes(catalog, section, fusion, missing));
      }
    }
  }
  found.erase("");
  return {found.begin(), found.end()};
}

}  // namespace

std::vector<std::string> adopt(Catalog& catalog, const std::vector<TensorSpec>& stored) {
  Names repeated;
  std::unordered_map<std::string_view, const TensorSpec*> unclaimed(stored.size());
  for (const TensorSpec& tensor : stored) {
    if (!unclaimed.emplace(tensor.name, &tensor).second) {
      repeated.push_back(tensor.name);
    }
  }

  Names misshapen;
  const auto claim = [&](TensorSpec& wanted) {
    const auto node = unclaimed.extract(wanted.name);
    if (node.empty()) {
      return false;
    }
    const TensorSpec& found = *node.mapped();
    if (found.shape != wanted.shape) {
      misshapen.push_back(text(found.name, " is ", found.shape, " and not ", wanted.shape));
    }
    wanted.dtype = found.dtype;
    return true;
  };
  Names missing;
  for (TensorSpec& tensor : catalog.tensors) {
    if (!claim(tensor)) {
      missing.push_back(tensor.name);
    }
  }
  Names ignored;
  for (TensorSpec& tensor : catalog.optional) {
    if (claim(tensor)) {
      ignored.push_back(tensor.name);
    }
  }
  Names unknown;
  for (const TensorSpec& tensor : stored) {
    if (unclaimed.contains(tensor.name)) {
      (is_harmless(catalog, tensor.name) ? ignored : unknown).push_back(tensor.name);
    }
  }

  std::string faults;
  const auto report = [&faults](std::string_view kind, const Names& names) {
    faults += names.empty() ? "" : text(" ", kind, ": ", abridged(names), ".");
  };
  report("Missing", missing);
  report("Unknown", unknown);
  report("Wrongly shaped", misshapen);
  report("Stored twice", repeated);
  report("Fused, but of different dtypes", mixed_fusions(catalog, missing));
  if (!faults.empty()) {
    throw CheckpointError(text("the checkpoint does not fit the ", catalog.family, " model in ",
                               catalog.config, ".", faults,
                               " Check that the weights and the config belong together"));
  }
  return ignored;
}

}  // namespace weightcast::model
