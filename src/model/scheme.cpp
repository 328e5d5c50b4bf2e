// The fields are those of transformers' FineGrainedFP8Config and CompressedTensorsConfig.
#include "model/scheme.hpp"

#include "base/limits.hpp"
#include "base/text.hpp"

namespace weightcast::model {
namespace {

void require(bool holds, const Config& config, const auto&... found) {
  if (!holds) {
    refuse_quantisation(config, text("its quantization_config has ", found...));
  }
}

/// Refuses the config if the field is present and has any other value than the one that is
/// supported.
void require_word(const Config& config, std::string_view field, std::string_view wanted) {
  const std::string word = config.string(field);
  require(word.empty() || word == wanted, config, field, " \"", word, '"');
}

void append(std::vector<std::string>& list, const std::vector<std::string>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

Scheme block_scheme(const Config& config) {
  require_word(config, "fmt", "e4m3");
  require_word(config, "activation_scheme", "dynamic");
  require_word(config, "store_dtype", "fp8");
  for (const char* field : {"kv_cache_scheme", "kv_cache_quant_algo"}) {
    require(!config.has(field), config, "a ", field);
  }
  require(config.strings("modules_to_convert").empty(), config, "modules_to_convert");
  const std::vector<std::int64_t> block = config.counts("weight_block_size");
  require(!block.empty(), config, "per-tensor scales (no weight_block_size)");
  require(block.size() == 2, config, "a weight_block_size of ", block.size(), " numbers");
  require(block[0] == kFp8BlockSide && block[1] == kFp8BlockSide, config, "weight_block_size ",
          Shape(block));

  Scheme scheme{.suffix = "_scale_inv",
                .block_rows = kFp8BlockSide,
                .block_columns = kFp8BlockSide,
                .targets = {"*"},
                .exclusions = config.strings("modules_to_not_convert")};
  append(scheme.exclusions, config.strings("ignored_layers"));  // vLLM's name for the list
  return scheme;
}

void check_channel_group(const Config& group) {
  const Config weights = group.object("weights");
  const std::int64_t bits = weights.size("num_bits", {8}).value;
  const std::string type = weights.has("type") ? weights.string("type") : "int";
  require(bits == 8 && type == "float", group, bits, "-bit ", type, " weights");
  require(weights.string("strategy") == "channel", group, "weights with the strategy \"",
          weights.string("strategy"), '"');
  require(!weights.has("symmetric") || weights.flag("symmetric"), group, "asymmetric weights");
  for (const char* field : {"input_activations", "output_activations"}) {
    require(!group.has(field) || group.object(field).flag("dynamic"), group, "static scales for ",
            field);
  }
}

Scheme channel_scheme(const Config& config, DType model_dtype) {
  require(!config.has("kv_cache_scheme"), config, "a kv_cache_scheme");
  if (config.has("sparsity_config")) {
    require_word(config.object("sparsity_config"), "format", "dense");
  }
  require(!config.has("transform_config") || config.object("transform_config").fields().empty(),
          config, "a transform_config");
  Scheme scheme{
      .suffix = "_scale", .scale_dtype = model_dtype, .exclusions = config.strings("ignore")};
  const Config groups = config.object("config_groups");
  for (const std::string& name : groups.fields()) {
    const Config group = groups.object(name);
    check_channel_group(group);
    for (const std::string& target : group.strings("targets")) {
      scheme.targets.push_back(target == "Linear" ? "*" : target);
    }
  }
  return scheme;
}

/// Older tools, MLX and composite models declare a quantisation elsewhere.
void check_unquantised(const Config& config) {
  for (const char* field :
       {"compression_config", "quantization", "quantize_config", "quant_config"}) {
    if (config.has(field)) {
      refuse_quantisation(config, text("declares a quantisation in the field ", field));
    }
  }
  if (config.has("text_config") && config.object("text_config").has("quantization_config")) {
    refuse_quantisation(config, "declares a quantisation in text_config");
  }
}

}  // namespace

void refuse_quantisation(const Config& config, std::string_view finding) {
  config.refuse(
      text(finding,
           ", which is not supported. Use the model's unquantised weights, or FP8 e4m3 with "
           "dynamic activations: in blocks (quant_method fp8, weight_block_size [128, 128]) or "
           "per channel (quant_method compressed-tensors, strategy channel)"));
}

Shape Scheme::block(const TensorSpec& weight) const {
  return {block_rows, block_columns.value_or(weight.shape[1])};
}

Box Scheme::blocks_of(const TensorSpec& weight, const Box& box) const {
  const Shape sizes = block(weight);
  Box blocks;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    const std::int64_t first = box.offset[dim] / sizes[dim];
    const std::int64_t last = (box.offset[dim] + box.extent[dim] - 1) / sizes[dim];
    blocks.offset.push_back(first);
    blocks.extent.push_back(last - first + 1);
  }
  return blocks;
}

TensorSpec Scheme::scale_of(const TensorSpec& weight) const {
  return {weight.name + suffix, scale_dtype, blocks_of(weight, Box::whole(weight.shape)).extent};
}

std::optional<Scheme> read_scheme(const Config& config, DType model_dtype) {
  if (!config.has("quantization_config")) {
    check_unquantised(config);
    return std::nullopt;
  }
  const Config quantisation = config.object("quantization_config");
  const std::string method = quantisation.string("quant_method");
  if (method == "fp8") {
    return block_scheme(quantisation);
  }
  require(method == "compressed-tensors", config, "quant_method \"", method, '"');
  return channel_scheme(quantisation, model_dtype);
}

}  // namespace weightcast::model
