#include <algorithm>
#include <charconv>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "model/catalog.hpp"
#include "plan/names.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model {
namespace {

using Names = std::vector<std::string>;

bool in_ignored_layer(const Catalog& catalog, std::string_view name) {
  const std::string& stem = catalog.layer_stem;
  if (!name.starts_with(stem)) {
    return false;
  }
  std::int64_t layer = -1;
  std::from_chars(name.data() + stem.size(), name.data() + name.size(), layer);
  const std::int64_t layers = catalog.layer_count().value;
  return layer >= layers && layer - layers < catalog.ignored_layers &&
         name.starts_with(layer_prefix(stem, layer));
}

bool is_harmless(const Catalog& catalog, std::string_view name) {
  return in_ignored_layer(catalog, name) ||
         std::ranges::any_of(
             catalog.ignored_prefixes,
             [name](const std::string& start) { return name.starts_with(start); }) ||
         std::ranges::any_of(catalog.ignored_suffixes,
                             [name](const std::string& suffix) { return name.ends_with(suffix); });
}

std::string describe(const TensorSpec& tensor) {
  return text(tensor.name, " (", tensor.dtype, ")");
}

/// Says how two parts of a fused tensor, or else their scales, differ in dtype, if they do.
std::string difference(const Catalog& catalog, const TensorSpec& one, const TensorSpec& other) {
  if (one.dtype != other.dtype) {
    return text(describe(one), " with ", describe(other));
  }
  const TensorSpec* scale = catalog.scale_of(one);
  const TensorSpec* other_scale = catalog.scale_of(other);
  return scale != nullptr && other_scale != nullptr ? difference(catalog, *scale, *other_scale)
                                                    : "";
}

std::string mixed_dtypes(const Catalog& catalog, Section section, const Fusion& fusion,
                         const std::set<std::string_view>& missing) {
  const TensorSpec* first = nullptr;
  for (const FusedRow& member : fusion.members) {
    for (std::int64_t i = 0; i < (fusion.of_experts() ? catalog.experts.value : 1); ++i) {
      const TensorSpec& part = catalog.tensor(section, member, i);
      if (missing.contains(part.name)) {
        continue;
      }
      if (first == nullptr) {
        first = &part;
      } else if (std::string how = difference(catalog, part, *first); !how.empty()) {
        return how;
      }
    }
  }
  return {};
}

bool is_fp8(DType dtype) { return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2; }

/// Matches stored tensors with the catalog's, and gathers every fault.
class Adoption {
 public:
  Adoption(Catalog& catalog, const std::vector<TensorSpec>& stored)
      : catalog_(catalog), stored_(stored), unclaimed_(stored.size()) {
    for (const TensorSpec& tensor : stored) {
      if (!unclaimed_.emplace(tensor.name, &tensor).second) {
        repeated_.push_back(tensor.name);
      }
    }
  }

  Names run() && {
    catalog_.scales.clear();
    catalog_.doubt.clear();
    catalog_.refusal.clear();
    for (std::size_t index = 0; index < catalog_.tensors.size(); ++index) {
      TensorSpec& tensor = catalog_.tensors[index];
      if (claim(tensor)) {
        claim_scale(tensor, std::ranges::binary_search(catalog_.projections, index));
      } else {
        missing_.push_back(tensor.name);
      }
    }
    Names ignored;
    for (TensorSpec& tensor : catalog_.optional) {
      if (claim(tensor)) {
        ignored.push_back(tensor.name);
      }
    }
    for (const TensorSpec& tensor : stored_) {
      if (unclaimed_.contains(tensor.name)) {
        (is_harmless(catalog_, tensor.name) ? ignored : unknown_).push_back(tensor.name);
      }
    }
    refuse_faults();
    return ignored;
  }

 private:
  /// Gives `wanted` its stored dtype, if it is stored.
  bool claim(TensorSpec& wanted) {
    const auto node = unclaimed_.extract(wanted.name);
    if (node.empty()) {
      return false;
    }
    const TensorSpec& found = *node.mapped();
    if (found.shape != wanted.shape) {
      misshapen_.push_back(text(found.name, " is ", found.shape, " and not ", wanted.shape));
    }
    wanted.dtype = found.dtype;
    return true;
  }

  void claim_scale(const TensorSpec& weight, bool is_projection) {
    if (!catalog_.scheme || !is_projection) {
      if (is_fp8(weight.dtype)) {
        (catalog_.scheme ? not_projections_ : undeclared_).push_back(weight.name);
      }
      return;
    }
    TensorSpec scale = catalog_.scheme->scale_of(weight);
    if (!claim(scale)) {
      if (is_fp8(weight.dtype)) {
        unscaled_.push_back(text(weight.name, " needs ", scale.name));
      }
    } else if (weight.dtype != kCodes) {
      stray_scales_.push_back(text(scale.name, " with ", describe(weight)));
    } else if (!is_wide_float(scale.dtype)) {
      mistyped_scales_.push_back(describe(scale));
    } else {
      catalog_.scales.emplace(weight.name, std::move(scale));
    }
  }

  void refuse_faults() const {
    std::string faults;
    const auto report = [&faults](std::string_view kind, const Names& names) {
      faults += names.empty() ? "" : text(" ", kind, ": ", abridged(names), ".");
    };
    report("Missing", missing_);
    report("FP8, but the config has no quantization_config", undeclared_);
    report("FP8, which only projections and experts may be", not_projections_);
    report("FP8 with no scale", unscaled_);
    report("A scale for a weight that is not float8_e4m3fn", stray_scales_);
    report("A scale that is not float32, bfloat16 or float16", mistyped_scales_);
    report("Unknown", unknown_);
    report("Wrongly shaped", misshapen_);
    report("Stored twice", repeated_);
    report("Fused, but of different dtypes", mixed_fusions(catalog_, missing_));
    if (!faults.empty()) {
      throw CheckpointError(text("the checkpoint does not fit the ", catalog_.family, " model in ",
                                 catalog_.config, ".", faults, ' ', remedy()));
    }
  }

  [[nodiscard]] std::string remedy() const {
    Names offered = unknown_;
    Names wanted;
    const std::set<std::string_view> missing(missing_.begin(), missing_.end());
    for (const TensorSpec& tensor : catalog_.tensors) {
      wanted.push_back(tensor.name);
      if (!missing.contains(tensor.name)) {
        offered.push_back(tensor.name);
      }
    }
    const auto cause = plan::explain_names(offered, wanted, {"the checkpoint", "the model"});
    return cause ? "It seems that " + *cause
                 : "Check that the weights and the config belong together";
  }

  Catalog& catalog_;
  const std::vector<TensorSpec>& stored_;
  std::unordered_map<std::string_view, const TensorSpec*> unclaimed_;
  Names missing_;
  Names undeclared_;
  Names not_projections_;
  Names unscaled_;
  Names stray_scales_;
  Names mistyped_scales_;
  Names unknown_;
  Names misshapen_;
  Names repeated_;
};

}  // namespace

Names mixed_fusions(const Catalog& catalog, const Names& missing) {
  const std::set<std::string_view> absent(missing.begin(), missing.end());
  std::set<std::string> found;  // the two sides mostly fuse the same parts
  for (const Section section : catalog.sections()) {
    const Pattern& pattern = catalog.pattern(section);
    for (const auto* side : {&pattern.megatron, &pattern.vllm}) {
      for (const Fusion& fusion : *side) {
        found.insert(mixed_dtypes(catalog, section, fusion, absent));
      }
    }
  }
  found.erase("");
  return {found.begin(), found.end()};
}

Names adopt(Catalog& catalog, const std::vector<TensorSpec>& stored) {
  return Adoption(catalog, stored).run();
}

}  // namespace weightcast::model
