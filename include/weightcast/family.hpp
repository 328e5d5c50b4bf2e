// A model family is a table of its tensors, made from `config.json`. See docs/command.md.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast {

/// A number, and the field that it came from, for messages.
struct Size {
  std::int64_t value = 0;
  std::string name = {};
};

std::ostream& operator<<(std::ostream& out, const Size& size);  ///< `hidden_size (4096)`

/// The fields of a `config.json`. A wrong one throws ModelError, naming the file and the field.
class Config {
 public:
  /// `origin` names the file in messages. `defaults` is a JSON object that supplies absent fields.
  Config(std::string_view json, std::string origin, std::string_view defaults = "{}");

  [[nodiscard]] const std::string& origin() const;
  /// Whether the field is there and not null.
  [[nodiscard]] bool has(std::string_view field) const;

  /// Returns a field that must be present and a positive number.
  [[nodiscard]] Size size(std::string_view field) const;
  /// A positive number, or `fallback` if it is absent or null.
  [[nodiscard]] Size size(std::string_view field, const Size& fallback) const;

  // For these, an absent or null field is zero, false or empty.
  [[nodiscard]] std::int64_t count(std::string_view field) const;
  [[nodiscard]] std::vector<std::int64_t> counts(std::string_view field) const;
  [[nodiscard]] bool flag(std::string_view field) const;
  [[nodiscard]] std::string string(std::string_view field) const;
  [[nodiscard]] std::vector<std::string> strings(std::string_view field) const;

  /// Returns a field that must be present and an object. Its defaults are the same field of this
  /// config's defaults.
  [[nodiscard]] Config object(std::string_view field) const;
  [[nodiscard]] std::vector<std::string> fields() const;

  /// Throws ModelError, with the file's name before `reason`.
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  struct Document;

  explicit Config(Document document);

  std::shared_ptr<const Document> document_;
};

/// How tensor parallelism cuts a tensor.
enum class Split : std::uint8_t {
  none,        ///< every rank holds all of it
  rows,        ///< dimension 0
  columns,     ///< dimension 1
  kv_heads,    ///< dimension 0; Megatron interleaves what is fused with it, vLLM may repeat heads
  vocabulary,  ///< dimension 0, after each side's padding
};

/// One tensor of the checkpoint, and how Megatron and vLLM hold it. Rows that have the same name on
/// one side are fused there, in their order.
struct Row {
  /// The tensor's name in the checkpoint. With `{}` in it, the row stands for one tensor per routed
  /// expert.
  std::string name;
  /// If it has no elements, neither side holds the tensor, and a checkpoint need not.
  Shape shape;
  /// The tensor's name in Megatron. For experts, `{}` is the number within the rank.
  std::string megatron;
  /// The tensor's name in vLLM, or empty if that is `name`. Experts are stacked under one name.
  std::string vllm = {};
  Split split = Split::none;
  /// What the split dimension counts, such as heads. The parallel size must divide it.
  Size units = Size();
  Role role = Role::other;
  /// The trainer holds it as float32, whatever the checkpoint's dtype.
  bool float32 = false;
  /// For a row of the last stage: the first stage's tensor that it shares.
  std::string tied_to = {};
  LatentHead head = {};  ///< for `Role::latent_up`
  /// For a tensor that is stored fused: the lengths of its pieces along the split dimension. Each
  /// is cut as if it were a row of its own, so `units` must divide each.
  std::vector<std::int64_t> segments = {};
  /// Each unit is a query head and then its gate. Megatron puts a group's gates after its queries.
  bool gated = false;
  /// vLLM leaves a shared expert whole on every rank once `tp`, `dp` and `ep` are all above 1.
  bool shared_expert = false;
};

enum class Place : std::uint8_t { first_stage, layers, last_stage };

struct Block {
  /// In layers, names leave out `model.layers.N.` and `decoder.layers.N.`.
  std::vector<Row> rows;
  Place place = Place::layers;
  /// Which layers have it; empty means all. Called only while a Model is being made.
  std::function<bool(std::int64_t layer)> in_layer = {};
  /// How many routed experts there are, if any row is theirs.
  Size experts = Size();
};

struct Table {
  std::vector<Block> blocks;
  /// Name suffixes of tensors that checkpoints may store but neither side needs.
  std::vector<std::string> ignored_suffixes = {".rotary_emb.inv_freq"};
  /// How many unused layers a checkpoint may store after the last one.
  std::int64_t ignored_layers = 0;
  /// A bound that vLLM's class for the family puts on `tp`.
  std::optional<Size> max_rollout_tp = std::nullopt;
  /// Like `ignored_suffixes`, for the starts of names.
  std::vector<std::string> ignored_prefixes = {};

  // These differ where the language model is one part of a larger model.
  std::optional<Size> layers = std::nullopt;  ///< if not the config's own `num_hidden_layers`
  std::string layer_prefix = "model.layers.";
  std::string megatron_layer_prefix = "decoder.layers.";
};

struct Family {
  std::string name;               ///< its `model_type`
  std::string architecture = {};  ///< for a built-in one, its entry in `architectures`
  std::string defaults = "{}";    ///< a JSON object: the values of fields that a config leaves out
  std::function<Table(const Config&)> table;
};

[[nodiscard]] const std::vector<Family>& built_in_families();

/// The blocks from which the built-in families are made.
namespace blocks {

[[nodiscard]] Block embedding(const Config& config);
/// The final norm and the head, which follows `tie_word_embeddings`.
[[nodiscard]] Block head(const Config& config);

struct Attention {
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
  bool output_gate = false;  ///< `q_proj` also holds a gate for each head
};
/// Grouped-query attention, and the norm before it.
[[nodiscard]] Block attention(const Config& config, const Attention& options = {});
/// DeepSeek's multi-head latent attention, and the norm before it.
[[nodiscard]] Block latent_attention(const Config& config);
/// Qwen3.5's linear attention, and the norm before it. `in_proj_b` and `in_proj_a` are never FP8,
/// so for a `quantised` checkpoint the trainer holds them apart from Megatron's `in_proj`.
[[nodiscard]] Block gated_delta_net(const Config& config, bool quantised = false);

/// A gated MLP, and the norm before it.
[[nodiscard]] Block dense_mlp(const Config& config, bool bias = false);

struct Experts {
  Size count;
  Size intermediate;
  Size shared_intermediate = Size();  ///< of all shared experts together
  bool router_bias = false;
  // The checkpoint's names.
  std::string module = "mlp";
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
  std::string shared = "shared_experts";
  bool shared_gate = false;  ///< whether `<shared>_gate` weighs the shared experts' output
};
/// A router, routed and shared experts, and the norm before them.
[[nodiscard]] Block experts(const Config& config, const Experts& options);

}  // namespace blocks
}  // namespace weightcast
