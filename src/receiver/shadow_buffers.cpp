#include "receiver/shadow_buffers.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/host_memory.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"

namespace weightcast::receiver {
namespace {

/// A shadow copy is aligned like its original, up to this, so that kernels take the same paths.
constexpr std::int64_t kAlignment = 256;
/// A smaller task is not worth waking a thread for.
constexpr std::int64_t kLeastTaskBytes = std::int64_t{8} << 20U;

bool are_alike_host_blocks(const at::Tensor& one, const at::Tensor& other) {
  return one.is_cpu() && other.is_cpu() && one.is_non_overlapping_and_dense() &&
         one.dtype() == other.dtype() && one.sizes() == other.sizes() &&
         one.strides() == other.strides();
}

/// `memcpy` writes large blocks without first reading them into the cache, and ATen does not.
void copy_host_bytes(const at::Tensor& to, const at::Tensor& from) {
  auto* target = static_cast<std::byte*>(to.data_ptr());
  const auto* source = static_cast<const std::byte*>(from.const_data_ptr());
  at::parallel_for(0, to.numel() * to.element_size(), kLeastTaskBytes,
                   [&](std::int64_t begin, std::int64_t end) {
                     std::memcpy(target + begin, source + begin, end - begin);
                   });
}

/// The addresses that an original spans.
struct Stretch {
  /// The device of the shadow copy. For an original with no real address, it also has the storage
  /// that the addresses are relative to.
  std::tuple<c10::DeviceType, c10::DeviceIndex, std::uintptr_t> space;
  std::int64_t begin;
  std::int64_t end;
  std::size_t original;

  auto operator<=>(const Stretch&) const = default;
};

/// In order of address. An empty tensor has none.
std::vector<Stretch> stretches_of(const std::vector<ShadowBuffers::Original>& originals) {
  std::vector<Stretch> stretches;
  for (std::size_t index = 0; index < originals.size(); ++index) {
    const auto& [tensor, place] = originals[index];
    if (tensor.numel() == 0) {
      continue;
    }
    const bool has_address = tensor.is_cpu() || tensor.is_cuda();
    const auto storage = std::bit_cast<std::uintptr_t>(tensor.storage().unsafeGetStorageImpl());
    const std::int64_t begin = has_address ? std::bit_cast<std::int64_t>(tensor.const_data_ptr())
                                           : tensor.storage_offset() * tensor.element_size();
    stretches.push_back({{place.type(), place.index(), has_address ? 0 : storage},
                         begin,
                         begin + static_cast<std::int64_t>(span_bytes(tensor)),
                         index});
  }
  std::ranges::sort(stretches);
  return stretches;
}

at::Tensor shadow_in(const at::Tensor& block, std::int64_t offset, const at::Tensor& original) {
  if (is_foreign(block)) {
    const at::Tensor bytes =
        block.narrow(0, offset, static_cast<std::int64_t>(span_bytes(original)));
    return bytes.view(original.scalar_type()).as_strided(original.sizes(), original.strides());
  }
  return at::from_blob(
      static_cast<std::byte*>(block.data_ptr()) + offset, original.sizes(), original.strides(),
      [block](void* /*data*/) {}, original.options().device(block.device()), block.device());
}

}  // namespace

Tensors ShadowBuffers::of(const std::vector<Original>& originals,
                          const std::function<void()>& progress) {
  const c10::InferenceMode inference;
  std::unordered_map<at::Device, std::int64_t> sizes;
  std::vector<std::int64_t> offsets(originals.size());
  std::optional<Stretch> run;  // of the latest originals that overlap
  std::int64_t shift = 0;      // from their addresses to their offsets
  for (const Stretch& next : stretches_of(originals)) {
    std::int64_t& size = sizes[originals[next.original].place];
    if (!run || run->space != next.space || run->end <= next.begin) {
      run = next;
      shift = size + ((next.begin - size) & (kAlignment - 1)) - next.begin;
    }
    run->end = std::max(run->end, next.end);
    offsets[next.original] = next.begin + shift;
    size = run->end + shift;
  }
  for (const auto& [place, bytes] : sizes) {
    provide(place, bytes, progress);
  }

  Tensors shadows;
  for (std::size_t index = 0; index < originals.size(); ++index) {
    const auto& [tensor, place] = originals[index];
    shadows.push_back(tensor.numel() == 0 ? allocate_tensor(spec_of("a weight", tensor), place)
                                          : shadow_in(blocks_.at(place), offsets[index], tensor));
  }
  return shadows;
}

void ShadowBuffers::provide(at::Device place, std::int64_t bytes,
                            const std::function<void()>& progress) {
  if (const auto held = blocks_.find(place);
      held != blocks_.end() && held->second.numel() >= bytes) {
    return;
  }
  blocks_.erase(place);  // first, to make room
  try {
    blocks_.emplace(place, place.is_cpu() ? allocate_on_host(bytes, progress)
                                          : allocate_tensor({"", DType::uint8, {bytes}}, place));
  } catch (const AllocationFailure& error) {
    free();
    throw OutOfMemoryError(
        rank_, text("rank ", rank_, " needs ", device::in_mebibytes(bytes), " of ",
                    place.is_cpu() ? "host" : place.str(), " memory to stage the new version, but ",
                    place.is_cpu() ? "" : "the allocator says: ", error.what(), "; make room, ",
                    place.is_cpu() ? "" : "stage on the host, ", "or update in place"));
  }
}

at::Tensor ShadowBuffers::allocate_on_host(std::int64_t bytes,
                                           const std::function<void()>& progress) const {
  struct Block {
    std::shared_ptr<std::byte> memory;
    std::shared_ptr<void> pin = nullptr;  // last, so that it ends first
  };
  const auto find_room = [&] {
    progress();
    return device::find_host_room();
  };
  const auto block = std::make_shared<Block>(Block{device::take_host_memory(bytes, find_room)});
  try {
    block->pin = device_.pin({block->memory.get(), static_cast<std::size_t>(bytes)});
  } catch (const Failure& failure) {
    log::warn(text("rank ", rank_,
                   " stages in pageable memory, which makes the pause longer: ", failure.what()));
  }
  return at::from_blob(
      block->memory.get(), {bytes}, [block](void* /*data*/) {}, at::TensorOptions(at::kByte));
}

void copy_tensor(const at::Tensor& to, const at::Tensor& from) {
  // Unlike merely turning autograd off, this may also write an engine's inference tensors.
  const c10::InferenceMode inference;
  if (are_alike_host_blocks(to, from)) {
    copy_host_bytes(to, from);
  } else if (to.numel() > 0) {
    to.copy_(from, /*non_blocking=*/to.is_cuda());
  }
}

void copy_each(const Tensors& to, const Tensors& from) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    copy_tensor(to[i], from[i]);
  }
}

}  // namespace weightcast::receiver
