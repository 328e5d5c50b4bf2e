#include "update/values.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <random>
#include <span>

#include "base/text.hpp"

namespace weightcast::test {
namespace {

std::span<unsigned char> bytes_of(const at::Tensor& contiguous) {
  return {static_cast<unsigned char*>(contiguous.data_ptr()), contiguous.nbytes()};
}

}  // namespace

at::Tensor values(const TensorSpec& tensor, const Box& box, Version version) {
  const bool is_nudged = version >= kNudged;
  const at::Tensor whole = is_nudged ? values(tensor, Box::whole(tensor.shape), 1)
                                     : poisoned(tensor.shape, tensor.dtype);
  std::minstd_rand random(std::hash<std::string>()(text(tensor.name, '@', version)));
  // Clearing this bit in every byte clears one in each exponent.
  const unsigned finite = whole.is_floating_point() ? 0xBF : 0xFF;
  const unsigned mask = tensor.dtype == DType::boolean ? 1 : finite;
  for (unsigned char& byte : bytes_of(whole)) {
    if (!is_nudged || random() % 400 == 0) {
      byte = (random() >> 8) & mask;
    }
  }
  return narrowed(whole, box);
}

at::Tensor cold_load(const LocalTensor& local, Version version) {
  return cold_load(local, [version](const Part&) { return version; });
}

at::Tensor cold_load(const LocalTensor& local, const VersionOf& version_of) {
  const at::Tensor loaded = poisoned(local.spec.shape, local.spec.dtype).zero_();
  for (const Part& part : local.parts) {
    at::Tensor place = loaded;
    const std::size_t stacked = part.at.size() - part.box.extent.size();
    for (std::size_t dim = 0; dim < stacked; ++dim) {
      place = place.select(0, part.at[dim]);
    }
    narrowed(place, {std::span(part.at).subspan(stacked), part.box.extent})
        .copy_(values(part.tensor, part.box, version_of(part)));
  }
  return loaded;
}

at::Tensor narrowed(at::Tensor tensor, const Box& box) {
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    tensor = tensor.narrow(dim, box.offset[dim], box.extent[dim]);
  }
  return tensor;
}

at::Tensor poisoned(const Shape& shape, DType dtype) {
  const at::Tensor tensor = at::empty(shape, to_scalar_type(dtype));
  std::ranges::fill(bytes_of(tensor), 0xFF);
  return tensor;
}

testing::AssertionResult same_bytes(const at::Tensor& found, const at::Tensor& expected) {
  if (!found.is_cpu() || !expected.is_cpu()) {
    return testing::AssertionFailure() << "a GPU tensor must go through to_host() to be compared";
  }
  if (found.sizes() != expected.sizes() || found.dtype() != expected.dtype()) {
    return testing::AssertionFailure()
           << found.dtype() << found.sizes() << " is not " << expected.dtype() << expected.sizes();
  }
  // ATen rewrites a bool that is neither 0 nor 1 as it copies, so those are read as bytes.
  const auto packed = [](const at::Tensor& tensor) {
    return (tensor.scalar_type() == at::kBool ? tensor.view(at::kByte) : tensor).contiguous();
  };
  const at::Tensor ours = packed(found);
  const at::Tensor theirs = packed(expected);
  const auto differing = std::ranges::mismatch(bytes_of(ours), bytes_of(theirs)).in1;
  if (differing != bytes_of(ours).end()) {
    return testing::AssertionFailure() << "byte " << differing - bytes_of(ours).begin() << " of "
                                       << found.dtype() << found.sizes() << " differs";
  }
  return testing::AssertionSuccess();
}

}  // namespace weightcast::test
