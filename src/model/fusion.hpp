// Groups the rows of a family's table that fuse into one local tensor, and builds that tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/family.hpp"

namespace weightcast::model {

[[nodiscard]] bool per_expert(std::string_view name);
/// `name`, with `number` in place of its `{}` if it has one.
[[nodiscard]] std::string numbered(std::string name, std::int64_t number);

/// The dimension along which a row is cut and fused.
[[nodiscard]] inline std::size_t split_dim(const Row& row) {
  return row.split == Split::columns ? 1 : 0;
}
[[nodiscard]] inline std::int64_t length(const Row& row) { return row.shape[split_dim(row)]; }
[[nodiscard]] inline std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

struct FusedRow {
  Row row;
  /// The index of its tensor within its section. The other experts' tensors follow that one.
  std::size_t offset = 0;
  /// For one of a row's segments: where it starts in the tensor. `row` then has its length.
  std::int64_t start = 0;
};

/// The rows that one side holds under one name. They differ only in their split and their length.
struct Fusion {
  std::string name;
  std::vector<FusedRow> members;

  [[nodiscard]] const Row& front() const { return members.front().row; }
  [[nodiscard]] bool of_experts() const { return per_expert(front().name); }
  [[nodiscard]] std::int64_t length() const;
  /// The number of key and value heads, or 0 if it holds none.
  [[nodiscard]] std::int64_t kv_heads() const;
};

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

/// The `index`-th of `count` equal shares of something.
struct Share {
  std::int64_t index = 0;
  std::int64_t count = 1;

  [[nodiscard]] Range of(std::int64_t length) const {
    return {index * (length / count), (index + 1) * (length / count)};
  }
};

/// Fills a local tensor with slices of checkpoint tensors, end to end along the split dimension.
class LocalTensorBuilder {
 public:
  /// The tensor is shaped like the members, but `length` long. With `stacked` above 0, it is that
  /// many such tensors along a new first dimension, which are filled in turn.
  LocalTensorBuilder(std::string name, DType dtype, const Fusion& fusion, std::int64_t length,
                     std::int64_t stacked = 0);

  /// `range` counts from the start of `member`. Does nothing if it is empty or reversed.
  void append(const TensorSpec& tensor, const FusedRow& member, Range range);
  /// Declares the rest to be padding.
  [[nodiscard]] LocalTensor finish() &&;

 private:
  LocalTensor local_;
  std::size_t dim_;        // of a checkpoint tensor
  std::size_t local_dim_;  // the same dimension, in the local tensor
  Shape next_;
};

}  // namespace weightcast::model
