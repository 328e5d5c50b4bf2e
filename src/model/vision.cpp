// Megatron's names are those of Megatron-Bridge, since megatron-core has no such tower.
#include "model/vision.hpp"

#include <utility>

#include "base/text.hpp"
#include "model/linear.hpp"

namespace weightcast::blocks {
namespace {

/// Reads a size with a tighter limit, because it is multiplied before the model's own limits are
/// checked.
std::int64_t small_size(const Config& config, std::string_view field) {
  constexpr std::int64_t kLargest = 256;
  const Size size = config.size(field);
  if (size.value > kLargest) {
    config.refuse(text(size, " is over the limit of ", kLargest));
  }
  return size.value;
}

/// Adds a LayerNorm. `megatron` is its name there, up to `weight` or `bias`.
void add_layer_norm(std::vector<Row>& rows, const std::string& name, const std::string& megatron,
                    std::int64_t size) {
  for (const char* kind : {"weight", "bias"}) {
    rows.push_back({text(name, '.', kind), {size}, megatron + kind});
  }
}

/// Adds `linear_fc1` and `linear_fc2`. `name` and `megatron` are their parent's two names.
void add_plain_mlp(std::vector<Row>& rows, const std::string& name, const std::string& megatron,
                   std::int64_t inputs, const Size& inner, std::int64_t outputs) {
  add_linear(rows,
             {name + ".linear_fc1",
              {inner.value, inputs},
              megatron + ".linear_fc1",
              "",
              Split::rows,
              inner},
             true);
  add_linear(rows,
             {name + ".linear_fc2",
              {outputs, inner.value},
              megatron + ".linear_fc2",
              "",
              Split::columns,
              inner},
             true);
}

}  // namespace

Block vision_tower(const Config& config) {
  const Size width = config.size("hidden_size");
  const std::int64_t hidden = width.value;
  const Size heads = config.size("num_heads");
  if (hidden % heads.value != 0) {
    config.refuse(text(heads, " must divide ", width));
  }
  const std::int64_t patch = config.size("patch_size").value;
  const std::int64_t depth = small_size(config, "depth");
  const std::int64_t merge = small_size(config, "spatial_merge_size");

  std::vector<Row> rows{{"patch_embed.proj.weight",
                         {hidden, config.size("in_channels").value,
                          config.size("temporal_patch_size").value, patch, patch},
                         "patch_embed.proj.weight"},
                        {"patch_embed.proj.bias", {hidden}, "patch_embed.proj.bias"},
                        {"pos_embed.weight",
                         {config.size("num_position_embeddings").value, hidden},
                         "pos_embed.weight"}};
  for (std::int64_t layer = 0; layer < depth; ++layer) {
    const std::string name = text("blocks.", layer, '.');
    const std::string megatron = text("decoder.layers.", layer, '.');
    add_layer_norm(rows, name + "norm1", megatron + "self_attention.linear_qkv.layer_norm_",
                   hidden);
    add_linear(rows,
               {.name = name + "attn.qkv",
                .shape = {3 * hidden, hidden},
                .megatron = megatron + "self_attention.linear_qkv",
                .split = Split::kv_heads,
                .units = heads,
                .segments = {hidden, hidden, hidden}},
               true);
    add_linear(rows,
               {name + "attn.proj",
                {hidden, hidden},
                megatron + "self_attention.linear_proj",
                "",
                Split::columns,
                heads},
               true);
    add_layer_norm(rows, name + "norm2", megatron + "mlp.linear_fc1.layer_norm_", hidden);
    add_plain_mlp(rows, name + "mlp", megatron + "mlp", hidden, config.size("intermediate_size"),
                  hidden);
  }
  const Size merged{hidden * merge * merge, width.name + " * spatial_merge_size^2"};
  add_layer_norm(rows, "merger.norm", "merger.patch_norm.", hidden);
  add_plain_mlp(rows, "merger", "merger", merged.value, merged,
                config.size("out_hidden_size").value);

  for (Row& row : rows) {
    row.name.insert(0, "model.visual.");
    row.megatron.insert(0, "vision_model.");
    row.vllm.clear();
    row.role = Role::other;  // The published FP8 checkpoints leave the tower as it is.
  }
  return {.rows = std::move(rows), .place = Place::first_stage};
}

}  // namespace weightcast::blocks
