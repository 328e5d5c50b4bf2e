#include "binding/binding.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

/// Fills the vector `to` with the elements of `from` that start at `first`, in row-major order.
void fetch_run(const at::Tensor& from, std::int64_t first, const at::Tensor& to) {
  if (to.numel() == from.numel()) {
    to.view(from.sizes()).copy_(from);
    return;
  }
  // The run is the end of one slice, some whole slices, and the start of another.
  const std::int64_t slice = from.numel() / from.size(0);
  for (std::int64_t done = 0, count = 0; done < to.numel(); done += count) {
    const std::int64_t index = (first + done) / slice;
    const std::int64_t within = (first + done) % slice;
    const std::int64_t left = to.numel() - done;
    const std::int64_t whole = within == 0 ? left / slice : 0;
    count = whole > 0 ? whole * slice : std::min(left, slice - within);
    fetch_run(whole > 0 ? from.narrow(0, index, whole) : from.select(0, index), within,
              to.narrow(0, done, count));
  }
}

}  // namespace

device::CopyTable table_of(std::span<const BoundCopy> copies) {
  device::CopyTable table;
  for (const BoundCopy& bound : copies) {
    (bound.memory == device::Memory::gpu ? table.gpu : table.host).push_back(bound.copy);
  }
  return table;
}

void check_reachable(const std::string& name, const at::Tensor& tensor, std::optional<int> gpu) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.has_storage() ||
      tensor.is_neg()) {
    throw UsageError(text(name, " is not an ordinary dense tensor"));
  }
  if (tensor.storage().device().is_meta()) {
    throw UsageError(text(name, " is on the meta device, and so has no values; load it first"));
  }
  if (tensor.is_cuda() && gpu != tensor.get_device()) {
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

Binding::Binding(const TensorSpec& spec, const at::Tensor& tensor, std::optional<int> gpu,
                 bool is_computed)
    : shape_(spec.shape), dtype_(spec.dtype) {
  check_reachable(spec.name, tensor, gpu);
  check_spec(spec, tensor);
  storage_ = tensor.storage();
  if (is_computed || is_foreign(tensor)) {
    fetched_from_ = tensor.detach();
  } else {
    data_ = static_cast<std::byte*>(tensor.data_ptr());
  }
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
  return bind_run(origin, strides, packed, {copy.box.extent, copy.first, copy.count, copy.offset});
}

BoundCopy Binding::whole(std::int64_t offset) const {
  return bind_run(0, strides_, dtype_, {shape_, 0, shape_.elements(), offset});
}

BoundCopy Binding::bind_run(std::int64_t origin, const Shape& strides, DType packed,
                            const kernels::Run& run) const {
  if (!fetched_from_.defined()) {
    return {kernels::make_copy(data_ + (origin * size_of(dtype_)), strides, dtype_, packed, run),
            memory_};
  }
  const auto fetched =
      std::make_shared<at::Tensor>(allocate_tensor({"", dtype_, {run.count}}, device()));
  fetch_run(fetched_from_.as_strided(run.extent, strides, fetched_from_.storage_offset() + origin),
            run.first, *fetched);
  // Digests depend on the position in the box, so compute its origin, which is never dereferenced.
  const std::uintptr_t start =
      std::bit_cast<std::uintptr_t>(fetched->data_ptr()) - (run.first * size_of(dtype_));
  return {kernels::make_copy(std::bit_cast<std::byte*>(start), {1}, dtype_, packed,
                             {{run.first + run.count}, run.first, run.count, run.offset}),
          memory_, fetched};
}

at::Tensor Binding::view(const Box& box) const {
  if (fetched_from_.defined()) {
    return allocate_tensor({"", dtype_, box.extent}, device()).copy_(view_of(fetched_from_, box));
  }
  const at::TensorOptions options = at::TensorOptions(device()).dtype(to_scalar_type(dtype_));
  return view_of(
      at::from_blob(data_, shape_, strides_, [](void* /*data*/) {}, options, device()), box);
}

}  // namespace weightcast
