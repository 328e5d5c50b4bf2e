#include "model/fusion.hpp"

#include <utility>

namespace weightcast::model {
namespace {

constexpr std::string_view kExpertNumber = "{}";

}  // namespace

bool per_expert(std::string_view name) {
  return name.find(kExpertNumber) != std::string_view::npos;
}

std::string numbered(std::string name, std::int64_t number) {
  if (const std::size_t at = name.find(kExpertNumber); at != std::string::npos) {
    name.replace(at, kExpertNumber.size(), std::to_string(number));
  }
  return name;
}

std::int64_t Fusion::length() const {
  std::int64_t total = 0;
  for (const FusedRow& member : members) {
    total += model::length(member.row);
  }
  return total;
}

std::int64_t Fusion::kv_heads() const {
  for (const FusedRow& member : members) {
    if (member.row.split == Split::kv_heads) {
      return member.row.units.value;
    }
  }
  return 0;
}

LocalTensorBuilder::LocalTensorBuilder(std::string name, DType dtype, const Fusion& fusion,
                                       std::int64_t length, std::int64_t stacked)
    : local_{.spec = {std::move(name), dtype, {}},
             .parts = {},
             .role = fusion.front().role,
             .head = fusion.front().head},
      dim_(split_dim(fusion.front())),
      local_dim_(stacked > 0 ? dim_ + 1 : dim_) {
  Shape& shape = local_.spec.shape;
  if (stacked > 0) {
    shape.push_back(stacked);
    local_.parts.reserve(static_cast<std::size_t>(stacked) * fusion.members.size());
  }
  for (const std::int64_t size : fusion.front().shape) {
    shape.push_back(size);
  }
  shape[local_dim_] = length;
  next_ = Shape::zeros(shape.size());
}

void LocalTensorBuilder::append(const TensorSpec& tensor, const FusedRow& member, Range range) {
  if (range.size() <= 0) {
    return;
  }
  if (next_[local_dim_] == local_.spec.shape[local_dim_]) {  // on to the next of the stack
    next_[local_dim_] = 0;
    ++next_[0];
  }
  Box box = Box::whole(tensor.shape);
  box.offset[dim_] = member.start + range.begin;
  box.extent[dim_] = range.size();
  local_.parts.push_back({tensor, box, next_});
  next_[local_dim_] += range.size();
}

LocalTensor LocalTensorBuilder::finish() && {
  Box rest{next_, local_.spec.shape};
  rest.extent[local_dim_] -= next_[local_dim_];
  if (rest.extent[local_dim_] > 0) {
    local_.padding.push_back(rest);
  }
  return std::move(local_);
}

}  // namespace weightcast::model
