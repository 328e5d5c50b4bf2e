#include "cli/weights.hpp"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <iterator>

#include "cli/random.hpp"
#include "weightcast/checkpoint.hpp"

namespace weightcast::cli {
namespace {

/// Fills the box of `shape` that starts at element `first`, a cache's worth of rows at a time.
void fill(const RandomTensor& random, const Shape& shape, std::int64_t first,
          const at::Tensor& view) {
  if (view.dim() > 2) {
    const Shape inner(std::span(shape.begin() + 1, shape.end()));
    for (std::int64_t i = 0; i < view.size(0); ++i) {
      fill(random, inner, first + i * inner.elements(), view[i]);
    }
    return;
  }
  constexpr std::int64_t kBatch = 1 << 18;
  const at::Tensor matrix = view.dim() == 2 ? view : view.view({1, -1});
  const std::int64_t columns = matrix.size(1);
  const std::int64_t pitch = view.dim() == 2 ? shape[1] : 0;
  for (const at::Tensor& rows : matrix.split(std::max<std::int64_t>(1, kBatch / columns))) {
    const at::Tensor values = at::empty(rows.sizes(), at::kFloat);
    for (std::int64_t row = 0; row < rows.size(0); ++row, first += pitch) {
      random.fill(first, std::span(values.data_ptr<float>() + row * columns, columns));
    }
    rows.copy_(values);
  }
}

void randomise(const Shard& shard, std::int64_t seed, Version version) {
  std::int64_t first = 0;
  for (std::size_t dim = 0; dim < shard.shape.size(); ++dim) {
    first = first * shard.shape[dim] + shard.offset[dim];
  }
  if (shard.view.numel() > 0) {
    const RandomTensor random(seed, version, shard.name, to_dtype(shard.view.scalar_type()));
    fill(random, shard.shape, first, shard.view);
  }
}

/// Leaves no copy in flight, to be timed as a part of the update.
void synchronise(at::Device device) {
  if (!device.is_cpu()) {
    at::accelerator::synchronizeDevice(device.index());
  }
}

}  // namespace

at::Device choose_device(int local_rank) {
  const int gpus = at::hasCUDA() ? static_cast<int>(at::getNumGPUs()) : 0;
  return gpus == 0 ? at::Device(at::kCPU)
                   : at::Device(at::kCUDA, static_cast<at::DeviceIndex>(local_rank % gpus));
}

void use_on_this_thread(at::Device device, int cores) {
  at::set_num_threads(std::min(cores, at::get_num_threads()));
  if (!device.is_cpu()) {
    at::accelerator::setDeviceIndex(device.index());
  }
}

std::vector<Shard> allocate_shards(const std::vector<LocalTensor>& locals, at::Device device) {
  std::vector<Shard> shards;
  for (const LocalTensor& local : locals) {
    const auto options = at::TensorOptions(device).dtype(to_scalar_type(local.spec.dtype));
    std::ranges::move(shards_of(local, at::zeros(local.spec.shape, options)),
                      std::back_inserter(shards));
  }
  return shards;
}

void load(const std::vector<Shard>& shards, Version version, const Models& models,
          const Flags& flags) {
  for (const Shard& shard : shards) {
    if (flags.random) {
      randomise(shard, flags.seed, version);
    } else {
      models.checkpoints[(version - 1) % models.checkpoints.size()].read(shard);
    }
  }
  if (!shards.empty()) {
    synchronise(shards.front().view.device());
  }
}

std::vector<Parameter> allocate_poisoned(const std::vector<LocalTensor>& locals,
                                         const LayoutRule& layouts, at::Device device) {
  std::vector<Parameter> parameters = allocate_parameters(locals, layouts, device);
  for (const Parameter& parameter : parameters) {
    for (const at::Tensor& tensor : parameter.runtime) {
      at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()).fill_(0xFF);
    }
  }
  synchronise(device);
  return parameters;
}

}  // namespace weightcast::cli
