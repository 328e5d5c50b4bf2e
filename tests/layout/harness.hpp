// Runs a layout as an update would, on poisoned memory.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "layout/host.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {

/// A local tensor that is one whole checkpoint tensor.
inline LocalTensor whole(const TensorSpec& spec, Role role = Role::projection,
                         LatentHead head = {}) {
  return {spec, {{spec, Box::whole(spec.shape), Shape::zeros(spec.shape.size())}}, {}, role, head};
}

template <typename Element>
at::Tensor tensor_of(std::vector<Element> values) {
  const at::ScalarType type = c10::CppTypeToScalarType<Element>::value;
  return at::from_blob(values.data(), {std::ssize(values)}, type).clone();
}

/// The tensor's bytes, in row-major order.
inline at::Tensor bytes_of(const at::Tensor& tensor) {
  return at::empty({tensor.numel()}, tensor.options())
      .view(tensor.sizes())
      .copy_(tensor)
      .view(-1)
      .view(at::kByte);
}

/// The tensor's bytes, read as `Element`s.
template <typename Element>
std::vector<Element> read(const at::Tensor& tensor) {
  const at::Tensor bytes = bytes_of(tensor);
  const auto* first = static_cast<const Element*>(bytes.const_data_ptr());
  return {first, first + (bytes.nbytes() / sizeof(Element))};
}

inline testing::AssertionResult same_bytes(const at::Tensor& found, const at::Tensor& expected) {
  if (found.sizes() != expected.sizes() || found.dtype() != expected.dtype()) {
    return testing::AssertionFailure() << found.dtype() << found.sizes() << " should be "
                                       << expected.dtype() << expected.sizes();
  }
  const at::Tensor differs = bytes_of(found).ne(bytes_of(expected));
  if (differs.any().item<bool>()) {
    return testing::AssertionFailure()
           << differs.sum().item<std::int64_t>() << " bytes of " << found.dtype() << found.sizes()
           << " differ, from byte " << differs.to(at::kByte).argmax().item<std::int64_t>();
  }
  return testing::AssertionSuccess();
}

/// A parameter under the layouts `names`, whose runtime bytes are all 0xFF.
inline Parameter poisoned(std::string_view names, const std::vector<LocalTensor>& canonical) {
  Parameter parameter = Parameter::allocate(canonical, layout_rule(names)(canonical), at::kCPU);
  for (const at::Tensor& tensor : parameter.runtime) {
    tensor.view(at::kByte).fill_(0xFF);
  }
  return parameter;
}

inline void update(const Parameter& parameter, const Tensors& values) {
  const Tensors canonical = parameter.layout->restore(parameter, Overwrite::whole);
  for (std::size_t i = 0; i < values.size(); ++i) {
    canonical.at(i).copy_(values[i]);
  }
  parameter.layout->post_process(parameter, canonical);
}

/// A parameter named `w` that has been updated to `weight`.
inline Parameter loaded(std::string_view names, const at::Tensor& weight,
                        Role role = Role::projection, LatentHead head = {}) {
  Parameter parameter =
      poisoned(names, {whole({"w", to_dtype(weight.scalar_type()), weight.sizes()}, role, head)});
  update(parameter, {weight});
  return parameter;
}

/// A suite that runs once as users get it, and once in the ATen form alone.
class BothForms : public testing::TestWithParam<const char*> {
 protected:
  BothForms() {
    if (GetParam() == std::string_view("aten")) {
      aten_only_.emplace();
    }
  }

 private:
  std::optional<layouts::AtenOnly> aten_only_;
};

}  // namespace weightcast::test
