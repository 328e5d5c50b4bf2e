#include "weightcast/shard.hpp"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes{at::kBool, at::kByte,     at::kChar,          at::kShort,
                                  at::kInt,  at::kLong,     at::kFloat8_e4m3fn, at::kFloat8_e5m2,
                                  at::kHalf, at::kBFloat16, at::kFloat,         at::kDouble};
static_assert(kScalarTypes.size() == static_cast<std::size_t>(DType::float64) + 1);

}  // namespace

at::ScalarType to_scalar_type(DType dtype) {
  return kScalarTypes.at(static_cast<std::size_t>(dtype));
}

DType to_dtype(at::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  if (found == kScalarTypes.end()) {
    throw UsageError(text("tensors of type ", type, " are not carried; view them as uint8"));
  }
  return static_cast<DType>(found - kScalarTypes.begin());
}

Shard Shard::whole(std::string name, at::Tensor view) {
  const Shape shape = spec_of(name, view).shape;
  return {std::move(name), shape, Shape::zeros(shape.size()), std::move(view)};
}

std::vector<Shard> shards_of(const LocalTensor& local, const at::Tensor& data) {
  check_spec(local.spec, data);
  plan::check_tiling(local);
  std::vector<Shard> shards;
  shards.reserve(local.parts.size());
  for (const Part& part : local.parts) {
    at::Tensor view = view_of(data, plan::local_box(part));
    while (std::cmp_greater(view.dim(), part.box.extent.size())) {
      view = view.squeeze(0);
    }
    shards.push_back(
        {part.tensor.name, part.tensor.shape, part.box.offset, view, part.tensor.dtype});
  }
  return shards;
}

TensorSpec spec_of(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    throw UsageError(text(name, " is an undefined tensor"));
  }
  try {
    return {name, to_dtype(tensor.scalar_type()), tensor.sizes()};
  } catch (const UsageError& error) {
    throw UsageError(text(name, ": ", error.what()));
  }
}

void check_spec(const TensorSpec& expected, const at::Tensor& tensor) {
  if (const TensorSpec found = spec_of(expected.name, tensor); found != expected) {
    throw UsageError(text(expected.name, " should be ", expected.dtype, expected.shape, " but is ",
                          found.dtype, found.shape));
  }
}

Part part_of(const Shard& shard) {
  const TensorSpec held = spec_of(shard.name, shard.view);
  return {.tensor = {shard.name, shard.dtype.value_or(held.dtype), shard.shape},
          .box = {shard.offset, held.shape},
          .at = Shape::zeros(held.shape.size())};
}

std::size_t span_bytes(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

at::Tensor view_of(const at::Tensor& tensor, const Box& box) {
  std::int64_t offset = tensor.storage_offset();
  for (std::size_t dim = 0; dim < box.offset.size(); ++dim) {
    offset += box.offset[dim] * tensor.strides()[dim];
  }
  return tensor.as_strided(box.extent, tensor.strides(), offset);
}

}  // namespace weightcast
