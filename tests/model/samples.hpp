// Small models, and short ways to read what a rank holds.
#pragma once

#include <gmock/gmock.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"
#include "weightcast/error.hpp"
#include "weightcast/model.hpp"

namespace weightcast::samples {

using Strings = std::vector<std::string>;

/// A small config of any family but those with a vision tower. `fields` come last, so they replace
/// earlier ones.
inline std::string config(std::string_view type, std::string_view fields = "") {
  return text(R"({"model_type": ")", type, R"(",
    "vocab_size": 150, "hidden_size": 8, "intermediate_size": 24, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 2,
    "num_local_experts": 6, "moe_intermediate_size": 12, "first_k_dense_replace": 1,
    "q_lora_rank": 5, "kv_lora_rank": 7, "qk_rope_head_dim": 2, "qk_nope_head_dim": 3,
    "v_head_dim": 4)",
              fields.empty() ? "" : ",\n", fields, "}");
}

inline Model small(std::string_view type, std::string_view fields = "") {
  return Model::parse(config(type, fields));
}

inline const std::string& name_of(const TensorSpec& tensor) { return tensor.name; }
inline const std::string& name_of(const LocalTensor& local) { return local.spec.name; }

template <typename Tensor>
Tensor named(const std::vector<Tensor>& tensors, std::string_view name) {
  for (const Tensor& tensor : tensors) {
    if (name_of(tensor) == name) {
      return tensor;
    }
  }
  throw std::out_of_range(text("there is no ", name));
}

/// "name shape" of each tensor that starts with `prefix`, without the prefix.
template <typename Tensor>
Strings under(const std::vector<Tensor>& tensors, std::string_view prefix) {
  Strings found;
  for (const Tensor& tensor : tensors) {
    if (name_of(tensor).starts_with(prefix)) {
      Shape shape;
      if constexpr (std::same_as<Tensor, LocalTensor>) {
        shape = tensor.spec.shape;
      } else {
        shape = tensor.shape;
      }
      found.push_back(text(name_of(tensor).substr(prefix.size()), " ", shape));
    }
  }
  return found;
}

/// Each part, without the start that its name shares with the others.
inline Strings parts(const LocalTensor& local, std::string_view start = "") {
  Strings found;
  for (const Part& part : local.parts) {
    const std::string& name = part.tensor.name;
    found.push_back(text(name.starts_with(start) ? name.substr(start.size()) : name, part.box,
                         " at ", part.at));
  }
  return found;
}

/// Matches a call that throws `Type`, with a message that holds every one of `words`.
template <typename Type>
auto refuses(const Strings& words) {
  std::vector<testing::Matcher<std::string>> each;
  each.reserve(words.size());
  for (const std::string& word : words) {
    each.emplace_back(testing::HasSubstr(word));
  }
  return testing::ThrowsMessage<Type>(testing::AllOfArray(each));
}

}  // namespace weightcast::samples
