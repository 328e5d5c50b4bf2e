#include "weightcast/shard.hpp"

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

}  // namespace weightcast
