#include "binding/binding.hpp"

#include <ATen/ops/from_blob.h>

#include "base/text.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"

namespace weightcast {

device::CopyTable table_of(std::span<const BoundCopy> copies) {
  device::CopyTable table;
  for (const auto& [copy, memory] : copies) {
    (memory == device::Memory::gpu ? table.gpu : table.host).push_back(copy);
  }
  return table;
}

void check_reachable(const std::string& name, const at::Tensor& tensor, std::optional<int> gpu) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.has_storage() ||
      tensor.is_neg()) {
    throw UsageError(text(name, " is not an ordinary dense tensor"));
  }
  if (!tensor.is_cpu() && !(tensor.is_cuda() && gpu == tensor.get_device())) {
    throw UsageError(text(name, " is on ", tensor.device(), ", but this rank works with the host",
                          gpu ? text(" and cuda:", *gpu) : " alone",
                          "; move it, or set Options::gpu"));
  }
  if (tensor.is_view() && tensor._base().has_storage() &&
      !tensor._base().storage().is_alias_of(tensor.storage())) {
    throw UsageError(text(name, " is a view of a tensor that has since moved to other memory, as ",
                          "`model.to()` moves it; use from_module and into_module, or get_shards, ",
                          "or make new Broadcasters"));
  }
  const std::size_t needed = (tensor.storage_offset() * tensor.itemsize()) + span_bytes(tensor);
  if (tensor.numel() > 0 && (tensor.storage().nbytes() < needed || !tensor.storage().data())) {
    throw UsageError(text(name, " needs ", needed, " bytes but its storage has ",
                          tensor.storage().nbytes(), "; if it was offloaded, bring it back first"));
  }
}

void check_cast(const TensorSpec& tensor, DType held) {
  if (!kernels::convertible(held, tensor.dtype)) {
    throw UsageError(text(tensor.name, " is held as ", held, " and declared as ", tensor.dtype,
                          ", but casts are offered only among float32, bfloat16 and float16"));
  }
}

Binding::Binding(const TensorSpec& spec, const at::Tensor& tensor, std::optional<int> gpu)
    : shape_(spec.shape), dtype_(spec.dtype) {
  check_reachable(spec.name, tensor, gpu);
  check_spec(spec, tensor);
  storage_ = tensor.storage();
  data_ = static_cast<std::byte*>(tensor.data_ptr());
  strides_ = tensor.strides();
  memory_ = tensor.is_cuda() ? device::Memory::gpu : device::Memory::host;
}

BoundCopy Binding::bind(const Part& part, const plan::Copy& copy) const {
  const std::size_t stacked = part.at.size() - copy.box.extent.size();
  std::int64_t origin = 0;
  Shape strides;
  for (std::size_t dim = 0; dim < part.at.size(); ++dim) {
    origin += part.at[dim] * strides_[dim];
    if (dim >= stacked) {
      origin += copy.box.offset[dim - stacked] * strides_[dim];
      strides.push_back(strides_[dim]);
    }
  }
  const DType packed = copy.unrounded ? DType::float32 : part.tensor.dtype;
  return {kernels::make_copy(data_ + (origin * size_of(dtype_)), strides, dtype_, packed,
                             {copy.box.extent, copy.first, copy.count, copy.offset}),
          memory_};
}

BoundCopy Binding::whole(std::int64_t offset) const {
  return {
      kernels::make_copy(data_, strides_, dtype_, dtype_, {shape_, 0, shape_.elements(), offset}),
      memory_};
}

at::Tensor Binding::view(const Box& box) const {
  const at::TensorOptions options = at::TensorOptions(device()).dtype(to_scalar_type(dtype_));
  return view_of(
      at::from_blob(data_, shape_, strides_, [](void* /*data*/) {}, options, device()), box);
}

}  // namespace weightcast
