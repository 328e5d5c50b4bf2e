// A family's table, expanded over one config's layers and experts. Both sides shard from this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "model/pattern.hpp"
#include "model/scheme.hpp"
#include "weightcast/family.hpp"

namespace weightcast::model {

/// One layer, or one end of the model.
struct Section {
  std::size_t pattern = 0;  ///< an index into `Catalog::patterns`
  std::size_t origin = 0;   ///< where its members' offsets count from, in `Catalog::tensors`
};

struct Catalog {
  std::string family;
  std::string config;  ///< the file's name, for messages
  Size experts;        ///< 0 if no layer has any
  std::optional<Size> max_rollout_tp;
  /// What comes before a layer's number, in the checkpoint and in Megatron.
  std::string layer_stem;
  std::string megatron_layer_stem;
  /// Why the config alone does not show that the family is right. Adopting a checkpoint clears it.
  std::string refusal;

  std::vector<TensorSpec> tensors;  ///< without scales
  std::vector<Pattern> patterns;
  Section first_stage;
  std::vector<Section> layers;
  Section last_stage;

  /// Tied copies and empty tensors, which a checkpoint may store or not.
  std::vector<TensorSpec> optional;
  std::vector<std::string> ignored_prefixes;
  std::vector<std::string> ignored_suffixes;
  std::int64_t ignored_layers = 0;

  std::optional<Scheme> scheme;
  std::vector<std::size_t> projections;  ///< the `tensors` that may be stored quantised
  std::unordered_map<std::string, TensorSpec> scales;  ///< by the name of the quantised weight
  /// Why the quantization_config alone gives no usable `scales`. Adopting a checkpoint clears it.
  std::string doubt;

  /// Null for a tensor that is not quantised.
  [[nodiscard]] const TensorSpec* scale_of(const TensorSpec& tensor) const {
    const auto found = scales.find(tensor.name);
    return found == scales.end() ? nullptr : &found->second;
  }
  [[nodiscard]] std::vector<Section> sections() const;
  [[nodiscard]] Size layer_count() const { return {std::ssize(layers), "num_hidden_layers"}; }
  [[nodiscard]] const Pattern& pattern(Section section) const { return patterns[section.pattern]; }
  [[nodiscard]] const TensorSpec& tensor(Section section, const FusedRow& member,
                                         std::int64_t expert = 0) const {
    return tensors[section.origin + member.offset + static_cast<std::size_t>(expert)];
  }
};

/// `stem`, the layer's number, and a dot.
[[nodiscard]] std::string layer_prefix(std::string_view stem, std::int64_t layer);

/// Throws ModelError for a fault of the config, and UsageError for one of the family.
[[nodiscard]] Catalog expand(const Family& family, const Config& config);

/// Describes each fused tensor whose parts, or their scales, differ in dtype. `missing` parts do
/// not count.
[[nodiscard]] std::vector<std::string> mixed_fusions(const Catalog& catalog,
                                                     const std::vector<std::string>& missing = {});

/// Gives the catalog's tensors their stored dtypes and scales, and returns the names of harmless
/// extras. After a CheckpointError, some may have changed.
[[nodiscard]] std::vector<std::string> adopt(Catalog& catalog,
                                             const std::vector<TensorSpec>& stored);

}  // namespace weightcast::model
