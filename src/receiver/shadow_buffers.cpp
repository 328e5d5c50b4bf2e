#include "receiver/shadow_buffers.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>
#include <tuple>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"

namespace weightcast::receiver {
namespace {

/// A shadow copy is aligned like its original, up to this, so that kernels take the same paths.
constexpr std::uintptr_t kAlignment = 64;
/// Less is not worth waking a thread for.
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

}  // namespace

Tensors ShadowBuffers::of(const Tensors& originals) {
  const c10::InferenceMode inference;
  const std::vector<Stretch> stretches = stretches_of(originals);
  provide(stretches);

  Tensors shadows;
  for (const at::Tensor& original : originals) {
    if (original.numel() == 0) {
      shadows.push_back(original);
      continue;
    }
    const Stretch own = stretch_of(original);
    const Stretch& stretch = *std::ranges::partition_point(stretches, [&](const Stretch& it) {
      return std::tie(it.space, it.end) < std::tie(own.space, own.end);
    });
    const at::Tensor& memory = memory_.at(stretch);
    const auto offset =
        static_cast<std::int64_t>((stretch.begin % kAlignment) + (own.begin - stretch.begin));
    if (is_foreign(original)) {
      const at::Tensor bytes =
          memory.narrow(0, offset, static_cast<std::int64_t>(span_bytes(original)));
      shadows.push_back(
          bytes.view(original.scalar_type()).as_strided(original.sizes(), original.strides()));
      continue;
    }
    auto* data = static_cast<std::byte*>(memory.data_ptr()) + offset;
    shadows.push_back(at::from_blob(
        data, original.sizes(), original.strides(), [keep = memory](void* /*data*/) {},
        original.options(), original.device()));
  }
  return shadows;
}

ShadowBuffers::Stretch ShadowBuffers::stretch_of(const at::Tensor& tensor) {
  const bool foreign = is_foreign(tensor);
  const auto storage = std::bit_cast<std::uintptr_t>(tensor.storage().unsafeGetStorageImpl());
  const std::uintptr_t begin = foreign ? tensor.storage_offset() * tensor.itemsize()
                                       : std::bit_cast<std::uintptr_t>(tensor.const_data_ptr());
  return {{tensor.device().type(), tensor.device().index(), foreign ? storage : 0},
          begin,
          begin + span_bytes(tensor)};
}

std::vector<ShadowBuffers::Stretch> ShadowBuffers::stretches_of(const Tensors& tensors) {
  std::set<Stretch> each;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() > 0) {
      each.insert(stretch_of(tensor));
    }
  }
  std::vector<Stretch> merged;
  for (const Stretch& next : each) {
    if (!merged.empty() && merged.back().space == next.space && next.begin < merged.back().end) {
      merged.back().end = std::max(merged.back().end, next.end);
    } else {
      merged.push_back(next);
    }
  }
  return merged;
}

/// Buffers that a partial update does not need are kept, unless the engine's tensors may have
/// moved.
void ShadowBuffers::provide(const std::vector<Stretch>& stretches) {
  if (std::ranges::all_of(stretches, [&](const Stretch& it) { return memory_.contains(it); })) {
    return;
  }
  std::erase_if(memory_,
                [&](const auto& it) { return !std::ranges::binary_search(stretches, it.first); });
  for (const Stretch& stretch : stretches) {
    if (memory_.contains(stretch)) {
      continue;
    }
    const auto bytes =
        static_cast<std::int64_t>((stretch.begin % kAlignment) + stretch.end - stretch.begin);
    const at::Device device(std::get<0>(stretch.space), std::get<1>(stretch.space));
    try {
      memory_.emplace(stretch, allocate_tensor({"", DType::uint8, {bytes}}, device));
    } catch (const AllocationFailure& error) {
      free();
      throw UsageError(text("staged mode has no room on ", device, " for a second copy of the ",
                            "weights; make room, or update in place: ", error.what()));
    }
  }
}

void copy_each(const Tensors& to, const Tensors& from) {
  // Unlike merely turning autograd off, this may also write an engine's inference tensors.
  const c10::InferenceMode inference;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (are_alike_host_blocks(to[i], from[i])) {
      copy_host_bytes(to[i], from[i]);
    } else if (to[i].numel() > 0) {
      to[i].copy_(from[i]);
    }
  }
}

}  // namespace weightcast::receiver
