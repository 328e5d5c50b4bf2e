// The rows of a linear layer, from which blocks are made.
#pragma once

#include <vector>

#include "weightcast/family.hpp"

namespace weightcast::blocks {

/// Adds a linear layer, given as its weight's row without the `.weight` in its names.
inline void add_linear(std::vector<Row>& rows, Row layer, bool bias = false) {
  if (layer.vllm.empty()) {
    layer.vllm = layer.name;
  }
  const auto add = [&](const char* suffix) -> Row& {
    Row& row = rows.emplace_back(layer);
    row.name += suffix;
    row.megatron += suffix;
    row.vllm += suffix;
    return row;
  };
  add(".weight").role = layer.role == Role::other ? Role::projection : layer.role;
  if (bias) {
    Row& row = add(".bias");
    row.shape = {layer.shape[0]};
    row.role = Role::other;
    // A bias runs along the rows, so cutting the columns leaves it whole.
    row.split = layer.split == Split::columns ? Split::none : layer.split;
  }
}

}  // namespace weightcast::blocks
