#include "model/catalog.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "model/scales.hpp"
#include "weightcast/error.hpp"
#include "weightcast/model.hpp"

namespace weightcast::model {
namespace {

using Blocks = std::vector<const Block*>;

std::optional<DType> stated_dtype(const Config& config) {
  const std::string_view field = config.has("dtype") ? "dtype" : "torch_dtype";
  if (!config.has(field)) {
    return std::nullopt;
  }
  const std::string name = config.string(field);
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32, DType::float64}) {
    if (name == text(dtype)) {
      return dtype;
    }
  }
  config.refuse(text(field, " must be bfloat16, float16, float32 or float64, not \"", name, '"'));
}

DType default_dtype(const Config& config) {
  std::optional<DType> dtype = stated_dtype(config);
  if (!dtype && config.has("text_config")) {
    dtype = stated_dtype(config.object("text_config"));
  }
  return dtype.value_or(DType::bfloat16);
}

/// As a double, because the product may be too large for an integer.
double elements(const Row& row) {
  double product = 1;
  for (const std::int64_t size : row.shape) {
    if (size < 0) {
      throw UsageError(text("the family's row ", row.name, " has a negative size: ", row.shape));
    }
    product *= static_cast<double>(size);
  }
  return product;
}

bool is_optional(const Row& row) { return !row.tied_to.empty() || elements(row) == 0; }

bool is_projection(const Row& row) {
  return row.role != Role::other && row.shape.size() == 2 && row.split != Split::vocabulary &&
         !row.float32 && !is_optional(row);
}

std::int64_t copies(const Block& block, const Row& row) {
  return per_expert(row.name) ? block.experts.value : 1;
}

class Expansion {
 public:
  Expansion(const Family& family, const Config& config)
      : config_(config),
        table_(family.table(config)),
        layers_(table_.layers ? table_.layers->value : config.size("num_hidden_layers").value),
        dtype_(default_dtype(config)) {
    catalog_.family = family.name;
    catalog_.config = config.origin();
    catalog_.max_rollout_tp = table_.max_rollout_tp;
    catalog_.layer_stem = table_.layer_prefix;
    catalog_.megatron_layer_stem = table_.megatron_layer_prefix;
    catalog_.ignored_prefixes = table_.ignored_prefixes;
    catalog_.ignored_suffixes = table_.ignored_suffixes;
    catalog_.ignored_layers = table_.ignored_layers;
    catalog_.scheme = read_scheme(config, dtype_);
  }

  Catalog run() && {
    if (layers_ < 1) {
      throw UsageError(text("the family's table has ", layers_, " layers; it needs at least one"));
    }
    // Everything is counted before anything is made, so that a huge model is refused quickly.
    const Blocks first = choose(Place::first_stage);
    const Blocks last = choose(Place::last_stage);
    std::vector<Blocks> layers;
    layers.reserve(static_cast<std::size_t>(std::min(layers_, kMaxModelTensors)));
    for (std::int64_t layer = 0; layer < layers_; ++layer) {
      layers.push_back(choose(Place::layers, layer));
    }

    catalog_.tensors.reserve(static_cast<std::size_t>(tensor_count_));
    catalog_.first_stage = add_section(first, "", 0);
    for (const Blocks& blocks : layers) {
      const std::string prefix = layer_prefix(catalog_.layer_stem, std::ssize(catalog_.layers));
      catalog_.layers.push_back(add_section(blocks, prefix, catalog_.tensors.size()));
    }
    catalog_.last_stage = add_section(last, "", 0);
    quantise_as_configured(catalog_);
    return std::move(catalog_);
  }

 private:
  Blocks choose(Place place, std::int64_t layer = 0) {
    Blocks blocks;
    for (const Block& block : table_.blocks) {
      if (block.place == place &&
          (place != Place::layers || !block.in_layer || block.in_layer(layer))) {
        blocks.push_back(&block);
        count(block);
      }
    }
    return blocks;
  }

  void count(const Block& block) {
    for (const Row& row : block.rows) {
      if (per_expert(row.name)) {
        note_experts(block, row);
      }
      if (is_optional(row)) {
        continue;
      }
      tensor_count_ += copies(block, row);
      if (tensor_count_ > kMaxModelTensors) {
        const Size& experts = catalog_.experts;
        config_.refuse(text("with num_hidden_layers (", layers_, ")",
                            experts.value > 0 ? text(" and ", experts) : "",
                            ", the model is over the limit of ", kMaxModelTensors, " tensors"));
      }
      element_count_ += elements(row) * static_cast<double>(copies(block, row));
      if (element_count_ > static_cast<double>(kMaxModelElements)) {
        config_.refuse(text("with ", row.name, " ", row.shape, ", the model is over the limit of ",
                            kMaxModelElements, " elements; check hidden_size",
                            row.units.name.empty() ? "" : " and ", row.units.name));
      }
    }
  }

  void note_experts(const Block& block, const Row& row) {
    if (catalog_.experts.value == 0) {
      catalog_.experts = block.experts;
    }
    if (block.experts.value <= 0 || block.experts.value != catalog_.experts.value) {
      throw UsageError(text("the family's row ", row.name, " is in a block with ",
                            block.experts.value,
                            " experts; set Block::experts, to the same number in every block"));
    }
  }

  /// Layers with the same blocks share a pattern.
  Section add_section(const Blocks& blocks, const std::string& prefix, std::size_t origin) {
    const auto [known, is_new] = patterns_.try_emplace(blocks, catalog_.patterns.size());
    if (is_new) {
      catalog_.patterns.push_back(make_pattern(blocks, catalog_.tensors.size() - origin));
    }
    for (const Block* block : blocks) {
      for (const Row& row : block->rows) {
        auto& list = is_optional(row) ? catalog_.optional : catalog_.tensors;
        for (std::int64_t expert = 0; expert < copies(*block, row); ++expert) {
          if (is_projection(row)) {
            catalog_.projections.push_back(list.size());
          }
          list.push_back({prefix + numbered(row.name, expert),
                          row.float32 ? DType::float32 : dtype_, row.shape});
        }
      }
    }
    return {known->second, origin};
  }

  [[nodiscard]] Pattern make_pattern(const Blocks& blocks, std::size_t offset) const {
    Pattern pattern;
    std::set<std::string_view> names;
    for (const Block* block : blocks) {
      for (const Row& row : block->rows) {
        if (!names.insert(row.name).second) {
          throw UsageError(text("the family has two rows for ", row.name, "; remove one"));
        }
        if (!row.tied_to.empty()) {
          pattern.add({row, tied_offset(*block, row)});
        } else if (!is_optional(row)) {
          pattern.add({row, offset});
          offset += static_cast<std::size_t>(copies(*block, row));
        }
      }
    }
    return pattern;
  }

  [[nodiscard]] std::size_t tied_offset(const Block& block, const Row& row) const {
    if (block.place == Place::last_stage && !per_expert(row.name)) {
      for (const Fusion& fusion : catalog_.pattern(catalog_.first_stage).megatron) {
        if (fusion.front().name == row.tied_to && fusion.front().shape == row.shape) {
          return fusion.members.front().offset;
        }
      }
    }
    throw UsageError(
        text("the family's row ", row.name, " is tied to ", row.tied_to,
             "; tie only a row of the last stage, to one of the first with its shape"));
  }

  const Config& config_;
  Table table_;
  std::int64_t layers_;
  DType dtype_;
  std::int64_t tensor_count_ = 0;
  double element_count_ = 0;
  std::map<Blocks, std::size_t> patterns_;
  Catalog catalog_;
};

}  // namespace

std::vector<Section> Catalog::sections() const {
  std::vector<Section> all = layers;
  all.insert(all.end(), {first_stage, last_stage});
  return all;
}

std::string layer_prefix(std::string_view stem, std::int64_t layer) {
  return std::string(stem) + std::to_string(layer) + '.';
}

Catalog expand(const Family& family, const Config& config) {
  if (!family.table) {
    throw UsageError(text("the family ", family.name, " has no table"));
  }
  return Expansion(family, config).run();
}

}  // namespace weightcast::model
