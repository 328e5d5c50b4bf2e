#include "layout/views.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <map>
#include <memory>
#include <vector>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

/// Faulting in fresh memory page by page takes longer than any layout's own work.
void ask_for_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  if (std::align(kHugePage, kHugePage, data, bytes)) {
    // This is only a hint, and small pages work too.
    madvise(data, bytes - (bytes % kHugePage), MADV_HUGEPAGE);
  }
}

}  // namespace

at::Tensor allocate_tensor(const TensorSpec& spec, at::Device device) {
  at::Tensor tensor;
  try {
    tensor = at::empty(spec.shape, at::TensorOptions(device).dtype(to_scalar_type(spec.dtype)));
  } catch (const c10::Error& error) {
    // Only the GPU's allocator has an exception of its own.
    if (!device.is_cpu() && dynamic_cast<const c10::OutOfMemoryError*>(&error) == nullptr) {
      throw;
    }
    throw AllocationFailure(error.what_without_backtrace());
  }
  if (device.is_cpu()) {
    ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes());
  }
  return tensor;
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

void zero_boxes(const at::Tensor& tensor, std::span<const Box> boxes) {
  std::map<std::vector<std::int64_t>, std::map<std::int64_t, Box>> by_other_dims;
  for (const Box& box : boxes) {
    std::vector<std::int64_t> others;
    for (std::size_t dim = 1; dim < box.offset.size(); ++dim) {
      others.insert(others.end(), {box.offset[dim], box.extent[dim]});
    }
    if (box.extent.elements() > 0) {
      by_other_dims[others].emplace(box.offset[0], box);
    }
  }
  for (const auto& [others, by_start] : by_other_dims) {
    for (auto next = by_start.begin(); next != by_start.end();) {
      Box joined = next->second;
      for (++next; next != by_start.end() && next->first == joined.offset[0] + joined.extent[0];
           ++next) {
        joined.extent[0] += next->second.extent[0];
      }
      view_of(tensor, joined).zero_();
    }
  }
}

}  // namespace weightcast
