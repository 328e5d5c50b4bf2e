// A family's table, expanded over one config's layers and experts. Both sides shard from this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/pattern.hpp"
#include "weightcast/family.hpp"

namespace weightcast::model {

inline constexpr std::string_view kLayers = "model.layers.";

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

  std::vector<TensorSpec> tensors;
  std::vector<Pattern> patterns;
  Section first_stage;
  std::vector<Section> layers;
  Section last_stage;

  /// Tied copies and empty tensors, which a checkpoint may store or not.
  std::vector<TensorSpec> optional;
  std::vector<std::string> ignored_suffixes;
  std::int64_t ignored_layers = 0;

  [[nodiscard]] Size layer_count() const { return {std::ssize(layers), "num_hidden_layers"}; }
  [[nodiscard]] const Pattern& pattern(Section section) const { return patterns[section.pattern]; }
  [[nodiscard]] const TensorSpec& tensor(Section section, const Member& member,
                                         std::int64_t expert = 0) const {
    return tensors[section.origin + member.offset + static_cast<std::size_t>(expert)];
  }
};

/// `stem`, the layer's number, and a dot.
[[nodiscard]] std::string layer_prefix(std::string_view stem, std::int64_t layer);

/// Throws ModelError for a fault of the config, and UsageError for one of the family.
[[nodiscard]] Catalog expand(const Family& family, const Config& config);

/// Gives the catalog's tensors their stored dtypes, and returns the names of harmless extras.
/// After a CheckpointError, some dtypes may have changed.
[[nodiscard]] std::vector<std::string> adopt(Catalog& catalog,
                                             const std::vector<TensorSpec>& stored);

}  // namespace weightcast::model
