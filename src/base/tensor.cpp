#include "base/tensor.hpp"

#include <functional>
#include <numeric>
#include <ostream>
#include <string_view>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

struct DTypeFacts {
  std::string_view name;
  std::int64_t size;
};

// In the order of the enumeration.
constexpr auto kDTypes = std::to_array<DTypeFacts>({
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
});
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::float64) + 1);

const DTypeFacts& facts(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)); }

}  // namespace

std::int64_t size_of(DType dtype) { return facts(dtype).size; }

bool is_wide_float(DType dtype) {
  return dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float32;
}

bool fits(const Box& box, const Shape& shape) {
  if (box.offset.size() != shape.size() || box.extent.size() != shape.size()) {
    return false;
  }
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.offset[dim] < 0 || box.extent[dim] < 0 || box.offset[dim] > shape[dim] ||
        box.extent[dim] > shape[dim] - box.offset[dim]) {
      return false;
    }
  }
  return true;
}

Shape Shape::zeros(std::size_t dims) {
  Shape shape;
  while (shape.size() < dims) {
    shape.push_back(0);
  }
  return shape;
}

void Shape::push_back(std::int64_t value) {
  if (size_ == kMaxDims) {
    throw UsageError(text("a shape that starts with ", *this, " has more than ", kMaxDims,
                          " dimensions; merge some of them"));
  }
  values_[size_++] = value;
}

std::int64_t Shape::elements() const {
  return std::accumulate(begin(), end(), std::int64_t{1}, std::multiplies<>());
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << facts(dtype).name; }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    out << (dim == 0 ? "" : ", ") << shape[dim];
  }
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, const Box& box) {
  out << '[';
  for (std::size_t dim = 0; dim < box.extent.size(); ++dim) {
    out << (dim == 0 ? "" : ", ") << box.offset[dim] << ':' << box.offset[dim] + box.extent[dim];
  }
  return out << ']';
}

}  // namespace weightcast
