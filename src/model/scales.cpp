#include "model/scales.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/name_set.hpp"
#include "base/text.hpp"

namespace weightcast::model {
namespace {

using Names = std::vector<std::string>;

/// A limit, because every wildcard is matched against every weight.
constexpr std::ptrdiff_t kMaxWildcards = 64;

/// compressed-tensors marks regular expressions with `re:`. Those that only join names with `.*`
/// become NameSet's patterns, and the rest give nothing.
std::optional<std::string> to_pattern(std::string_view entry) {
  if (!entry.starts_with("re:")) {
    return std::string(entry);
  }
  entry.remove_prefix(entry.starts_with("re:^") ? 4 : 3);
  entry.remove_suffix(entry.ends_with('$') ? 1 : 0);
  std::string pattern;
  while (!entry.empty()) {
    if (entry.starts_with(".*") || entry.starts_with("\\.")) {
      entry.remove_prefix(1);
    } else if (std::string_view("\\^$|?*+()[]{}").find(entry.front()) != std::string_view::npos) {
      return std::nullopt;
    }
    pattern += entry.front();
    entry.remove_prefix(1);
  }
  return pattern;
}

/// Sets `doubt` for a list that cannot be followed.
NameSet to_name_set(const Names& entries, std::string& doubt) {
  Names patterns;
  for (const std::string& entry : entries) {
    if (std::optional<std::string> pattern = to_pattern(entry)) {
      patterns.push_back(*std::move(pattern));
    } else {
      doubt = text("has the regular expression \"", entry, "\", of which only .* is understood");
    }
  }
  const auto is_wild = [](const std::string& it) { return it.find('*') != std::string::npos; };
  if (std::ranges::count_if(patterns, is_wild) > kMaxWildcards) {
    doubt = text("has a list with more than ", kMaxWildcards, " wildcards");
  }
  return NameSet(patterns);
}

/// Whether the set has the weight's module, a parent of it, or its last components. A name is cut
/// only at dots, so the router `mlp.gate` never stands for `mlp.gate_proj`.
bool selects(const NameSet& set, const std::string& weight) {
  const std::string module = weight.substr(0, weight.rfind('.'));
  for (auto dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1)) {
    if (set.contains(module.substr(0, dot)) || set.contains(module.substr(dot + 1))) {
      return true;
    }
  }
  return set.contains(module);
}

LocalTensor local_scale(const Catalog& catalog, const Scheme& scheme, const LocalTensor& weight) {
  const std::size_t rows = weight.spec.shape.size() - 2;  // a stack has dimensions before this one
  const TensorSpec& first = catalog.scales.at(weight.parts.front().tensor.name);
  LocalTensor scale{.spec = {weight.spec.name + scheme.suffix, first.dtype, weight.spec.shape},
                    .parts = {},
                    .role = Role::scale};
  scale.spec.shape[rows] = scale.spec.shape[rows + 1] = 0;

  // For rows and columns: from where a part starts in the weight to where its blocks do.
  std::array<std::map<std::int64_t, std::int64_t>, 2> starts;
  scale.parts.reserve(weight.parts.size());
  for (const Part& part : weight.parts) {
    Part blocks{catalog.scales.at(part.tensor.name), scheme.blocks_of(part.tensor, part.box),
                part.at};
    for (std::size_t dim = 0; dim < starts.size(); ++dim) {
      std::int64_t& length = scale.spec.shape[rows + dim];
      const auto [start, is_new] = starts[dim].try_emplace(part.at[rows + dim], length);
      length += is_new ? blocks.box.extent[dim] : 0;
      blocks.at[rows + dim] = start->second;
    }
    scale.parts.push_back(std::move(blocks));
  }
  return scale;
}

}  // namespace

void quantise_as_configured(Catalog& catalog) {
  if (!catalog.scheme) {
    return;
  }
  const NameSet targets = to_name_set(catalog.scheme->targets, catalog.doubt);
  const NameSet exclusions = to_name_set(catalog.scheme->exclusions, catalog.doubt);
  if (!catalog.doubt.empty()) {
    return;
  }
  for (const std::size_t index : catalog.projections) {
    TensorSpec& weight = catalog.tensors[index];
    if (selects(targets, weight.name) && !selects(exclusions, weight.name)) {
      weight.dtype = kCodes;
      catalog.scales.emplace(weight.name, catalog.scheme->scale_of(weight));
    }
  }
  if (const Names mixed = mixed_fusions(catalog); !mixed.empty()) {
    catalog.doubt = text("quantises only some parts of fused weights: ", abridged(mixed));
  }
}

std::vector<TensorSpec> with_scales(const Catalog& catalog) {
  std::vector<TensorSpec> all;
  all.reserve(catalog.tensors.size() + catalog.scales.size());
  for (const TensorSpec& tensor : catalog.tensors) {
    all.push_back(tensor);
    if (const TensorSpec* scale = catalog.scale_of(tensor)) {
      all.push_back(*scale);
    }
  }
  return all;
}

std::vector<LocalTensor> with_scales(const Catalog& catalog, std::vector<LocalTensor> weights) {
  if (!catalog.scheme) {
    return weights;
  }
  std::vector<LocalTensor> all;
  for (LocalTensor& weight : weights) {
    all.push_back(std::move(weight));
    if (all.back().spec.dtype == kCodes) {
      all.push_back(local_scale(catalog, *catalog.scheme, all.back()));
    }
  }
  return all;
}

}  // namespace weightcast::model
