#include "layout/overlap.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>
#include <vector>

#include "base/tensor.hpp"
#include "layout/views.hpp"

namespace weightcast {
namespace {

/// For each stride, from the longest down, the most steps that can be taken with it.
using Steps = std::map<std::int64_t, std::int64_t, std::greater<>>;

/// Whether the strides from `next` on, which span `span` bytes, can add up to `distance`.
bool can_add_up(const Steps& steps, Steps::const_iterator next, std::int64_t span,
                std::int64_t distance) {
  if (next == steps.end()) {
    return distance == 0;
  }
  const auto [stride, most] = *next;
  const std::int64_t rest = span - (stride * most);
  for (std::int64_t count = std::min(most, distance / stride);
       count >= 0 && distance - (count * stride) <= rest; --count) {
    if (can_add_up(steps, std::next(next), rest, distance - (count * stride))) {
      return true;
    }
  }
  return false;
}

}  // namespace

Occupancy::Occupancy(const at::Tensor& tensor)
    : dtype_(tensor.scalar_type()), shape_(tensor.sizes()) {
  const at::Storage& storage = tensor.storage();
  const bool has_address = storage.nbytes() > 0 && !is_foreign(tensor);
  const auto base = std::bit_cast<std::int64_t>(has_address ? storage.data() : nullptr);
  space_ = {tensor.get_device(),
            base == 0 ? std::bit_cast<std::uintptr_t>(storage.unsafeGetStorageImpl()) : 0};
  begin_ = base + (tensor.storage_offset() * tensor.element_size());
  end_ = begin_ + static_cast<std::int64_t>(span_bytes(tensor));
  for (const std::int64_t stride : tensor.strides()) {
    strides_.push_back(stride * tensor.element_size());
  }
}

bool Occupancy::comes_before(const Occupancy& other) const {
  return std::tie(space_, begin_, other.end_) < std::tie(other.space_, other.begin_, end_);
}

bool Occupancy::reaches(const Occupancy& later) const {
  return space_ == later.space_ && end_ > later.begin_;
}

/// A shared byte is some strides forward from this tensor's first byte, and some back from the
/// other's last.
bool Occupancy::overlaps(const Occupancy& other) const {
  if (!reaches(other) || !other.reaches(*this)) {
    return false;
  }
  Steps steps;
  for (const Occupancy* it : {this, &other}) {
    steps[1] += static_cast<std::int64_t>(c10::elementSize(it->dtype_)) - 1;
    for (std::size_t dim = 0; dim < it->shape_.size(); ++dim) {
      steps[it->strides_[dim]] += it->shape_[dim] - 1;
    }
  }
  steps.erase(0);
  const std::int64_t span = (end_ - begin_ - 1) + (other.end_ - other.begin_ - 1);
  return can_add_up(steps, steps.begin(), span, other.end_ - 1 - begin_);
}

std::optional<Shape> Occupancy::corner_of(const Occupancy& inner) const {
  if (space_ != inner.space_ || dtype_ != inner.dtype_ || shape_.size() != inner.shape_.size()) {
    return std::nullopt;
  }
  std::vector<std::size_t> dims(shape_.size());
  std::iota(dims.begin(), dims.end(), std::size_t{0});
  std::ranges::sort(dims, std::greater(), [&](std::size_t dim) { return strides_[dim]; });

  Shape corner = Shape::zeros(shape_.size());
  std::int64_t distance = inner.begin_ - begin_;
  for (const std::size_t dim : dims) {
    if (inner.shape_[dim] > 1 && inner.strides_[dim] != strides_[dim]) {
      return std::nullopt;
    }
    if (shape_[dim] > 1 && strides_[dim] > 0) {
      corner[dim] = distance / strides_[dim];
      distance %= strides_[dim];
    }
  }
  return distance == 0 && fits({corner, inner.shape_}, shape_) ? std::optional(corner)
                                                               : std::nullopt;
}

}  // namespace weightcast
