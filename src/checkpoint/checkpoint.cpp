// Implements Checkpoint. This is the only file in its folder that uses LibTorch.
#include "weightcast/checkpoint.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <functional>
#include <span>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "checkpoint/file.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/json_walk.hpp"
#include "checkpoint/safetensors.hpp"
#include "weightcast/shard.hpp"

namespace weightcast {

using checkpoint::Folder;
using checkpoint::StoredTensor;

namespace {

constexpr std::int64_t kStagingBytes = std::int64_t{4} << 20;

/// Halves the view until a piece fits the staging buffer, so that a shard is never held twice.
void fill(const Folder& folder, const StoredTensor& tensor, Shape offset, const at::Tensor& view) {
  if (view.numel() * size_of(tensor.spec.dtype) <= kStagingBytes) {
    const at::Tensor staging = at::empty(view.sizes(), to_scalar_type(tensor.spec.dtype));
    folder.read(tensor, {offset, view.sizes()}, static_cast<std::byte*>(staging.data_ptr()));
    view.copy_(staging);
    return;
  }
  std::int64_t dim = 0;
  while (view.size(dim) == 1) {
    ++dim;
  }
  const std::int64_t half = view.size(dim) / 2;
  fill(folder, tensor, offset, view.narrow(dim, 0, half));
  offset[dim] += half;
  fill(folder, tensor, offset, view.narrow(dim, half, view.size(dim) - half));
}

}  // namespace

struct Checkpoint::State {
  std::filesystem::path path;
  Folder folder;
  std::vector<TensorSpec> specs;  ///< of `folder.tensors`, in their order
};

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::open(const std::filesystem::path& folder,
                            const std::vector<TensorSpec>& expected) {
  State state{folder, Folder::scan(folder, expected), {}};
  for (const StoredTensor& tensor : state.folder.tensors) {
    state.specs.push_back(tensor.spec);
  }
  return Checkpoint(std::make_shared<const State>(std::move(state)));
}

const std::vector<TensorSpec>& Checkpoint::tensors() const { return state_->specs; }

void Checkpoint::read(const Shard& shard) const {
  const auto spec = std::ranges::lower_bound(state_->specs, shard.name, {}, &TensorSpec::name);
  if (spec == state_->specs.end() || spec->name != shard.name) {
    throw CheckpointError(
        text(state_->path.string(), " has no tensor ", checkpoint::quote(shard.name)));
  }
  if (spec->shape != shard.shape) {
    throw CheckpointError(text(state_->path.string(), " has ", checkpoint::quote(shard.name),
                               " as ", spec->shape, ", but a shard takes it for ", shard.shape));
  }
  if (!fits({shard.offset, shard.view.sizes()}, shard.shape)) {
    throw UsageError(text("a shard of ", checkpoint::quote(shard.name), " with the shape ",
                          Shape(shard.view.sizes()), " at ", shard.offset, " does not lie within ",
                          shard.shape));
  }
  if (shard.view.numel() > 0) {
    const c10::NoGradGuard no_grad;
    fill(state_->folder, state_->folder.tensors[spec - state_->specs.begin()], shard.offset,
         shard.view);
  }
}

std::uint64_t Checkpoint::fingerprint() const { return state_->folder.fingerprint(); }

void write_safetensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  // With the widest elements first, every tensor is aligned.
  NamedTensors ordered = tensors;
  std::ranges::stable_sort(ordered, std::greater<>(),
                           [](const auto& named) { return named.second.element_size(); });
  std::vector<TensorSpec> specs;
  for (const auto& [name, tensor] : ordered) {
    specs.push_back({name, to_dtype(tensor.scalar_type()), tensor.sizes()});
  }

  checkpoint::naming_file("write", path, [&] {
    const std::string header = checkpoint::format_header(specs);
    checkpoint::OutputFile file(path);
    file.write(std::as_bytes(std::span(header)));
    for (const auto& [name, tensor] : ordered) {
      const at::Tensor host = tensor.detach().contiguous().cpu();
      file.write({static_cast<const std::byte*>(host.const_data_ptr()), host.nbytes()});
    }
    file.commit();
  });
}

}  // namespace weightcast
