#include "device/cuda.hpp"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <iomanip>
#include <sstream>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"
#include "device/cuda_digester.hpp"
#include "device/cuda_ipc.hpp"
#include "device/nvlink.hpp"
#include "device/table_pool.hpp"
#include "kernels/launch.hpp"
#include "weightcast/error.hpp"

namespace weightcast::device {
namespace {

using kernels::Copy;

/// The kernel can access a slot in either kind of memory. The host accesses a slot on the GPU
/// through a pinned staging buffer.
class CudaSlot final : public Slot {
 public:
  CudaSlot(int gpu, std::shared_ptr<std::byte> data, std::size_t bytes, Memory memory)
      : gpu_(gpu),
        bytes_(bytes),
        memory_(memory),
        data_(std::move(data)),
        tables_(gpu),
        finished_(gpu) {}

  std::byte* data() override { return data_.get(); }

  void reserve(const Needs& needs) override {
    const std::size_t runs = needs.copies + (bytes_ / kernels::kMaxRunBytes);
    tables_.reserve(runs * sizeof(kernels::TiledRun));
    if (needs.host_tensors) {
      host_side();
    }
  }

  void pack(const CopyTable& table) override {
    const OnGpu on(gpu_);
    cudaStream_t stream = current_stream(gpu_);
    if (!table.host.empty()) {
      kernels::pack(table.host, host_side(), table.host_digests);
      // This copy overwrites the GPU tensors' runs that lie between the host tensors' runs, so the
      // kernel is launched after it.
      mirror(table.host, data(), host_side(), stream);
    }
    launch<kernels::PackKernel>(table, stream);
    finished_.record(stream);
  }

  void unpack(const CopyTable& table, const Await& await) override {
    const OnGpu on(gpu_);
    cudaStream_t stream = current_stream(gpu_);
    if (!table.host.empty()) {
      mirror(table.host, host_side(), data(), stream);
    }
    launch<kernels::UnpackKernel>(table, stream);
    finished_.record(stream);
    if (!table.host.empty()) {
      if (memory_ == Memory::gpu) {
        await(finished_);
      }
      kernels::unpack(table.host, host_side(), table.host_digests);
    }
  }

  bool idle() override { return finished_.done(); }

 private:
  /// The bucket as the host sees it.
  std::byte* host_side() {
    if (memory_ == Memory::gpu && !staging_) {
      staging_ = allocate(gpu_, bytes_, Memory::host);
    }
    return staging_ ? staging_.get() : data();
  }

  /// Copies the bytes that `copies` span between the slot and its staging buffer, if it has one.
  static void mirror(std::span<const Copy> copies, std::byte* to, const std::byte* from,
                     cudaStream_t stream) {
    if (to != from) {
      const std::int64_t begin = copies.front().offset;
      const auto bytes = static_cast<std::size_t>(end_of(copies.back()) - begin);
      check_cuda(cudaMemcpyAsync(to + begin, from + begin, bytes, cudaMemcpyDefault, stream),
                 "copying a bucket between the host and the GPU");
    }
  }

  template <typename Kernel>
  void launch(const CopyTable& table, cudaStream_t stream) {
    if (table.gpu.empty()) {
      return;
    }
    const kernels::TileTable tiles(table.gpu);
    tables_.begin_batch();
    const std::byte* replica = table.keeper != nullptr ? table.keeper->keep(tiles.bytes())
                                                       : tables_.keep(tiles.bytes(), stream);
    const Kernel kernel{.tiles = tiles.at(replica), .bucket = data(), .sums = table.gpu_digests};
    check_cuda(kernels::enqueue(kernel, stream), "launching the copy kernel");
  }

  int gpu_;
  std::size_t bytes_;
  Memory memory_;
  std::shared_ptr<std::byte> data_;
  std::shared_ptr<std::byte> staging_;
  TableCache tables_;
  CudaEvent finished_;
};

/// The guard that `Device::use_side_stream` returns.
class OnSideStream {
 public:
  OnSideStream(int gpu, c10::Stream side)
      : gpu_(gpu), on_(gpu), finished_(gpu), previous_(exchange_stream(side)) {}
  OnSideStream(const OnSideStream&) = delete;
  OnSideStream& operator=(const OnSideStream&) = delete;

  ~OnSideStream() {
    try {
      cudaStream_t side = current_stream(gpu_);
      exchange_stream(previous_);
      finished_.record(side);
      finished_.block(current_stream(gpu_));
    } catch (const Failure& failure) {
      log::warn(failure.what());  // the GPU has failed, so the next call on it fails too
    }
  }

 private:
  int gpu_;
  OnGpu on_;
  CudaEvent finished_;
  c10::Stream previous_;
};

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, gpu), "asking about a GPU");
  return properties;
}

std::string uuid_of(const cudaDeviceProp& properties) {
  std::ostringstream out;
  out << "GPU-" << std::hex << std::setfill('0');
  for (const char byte : properties.uuid.bytes) {
    out << std::setw(2) << unsigned{static_cast<unsigned char>(byte)};
  }
  return out.str();
}

std::string pci_address_of(const cudaDeviceProp& properties) {
  return text(std::hex, std::setfill('0'), std::setw(4), properties.pciDomainID, ':', std::setw(2),
              properties.pciBusID, ':', std::setw(2), properties.pciDeviceID, ".0");
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int gpu) : gpu_(gpu) {
    const OnGpu on(gpu_);
    const cudaDeviceProp properties = properties_of(gpu_);
    uuid_ = uuid_of(properties);
    pci_address_ = pci_address_of(properties);
    check_cuda(kernels::preload(),
               text("loading the kernels, for which CMAKE_CUDA_ARCHITECTURES must cover ",
                    properties.major, properties.minor));
  }

  [[nodiscard]] std::string identity() const override { return uuid_; }
  [[nodiscard]] int switch_links() const override { return count_switch_links(pci_address_); }

  std::unique_ptr<Slot> make_slot(std::size_t bytes, Memory memory) override {
    return std::make_unique<CudaSlot>(gpu_, allocate(gpu_, bytes, memory), bytes, memory);
  }

  Export make_export(std::size_t bytes) override { return export_gpu_memory(gpu_, bytes); }
  std::shared_ptr<std::byte> map(const Bytes& handle) override {
    return map_gpu_memory(gpu_, handle);
  }
  std::unique_ptr<Slot> slot_over(std::shared_ptr<std::byte> data, std::size_t bytes) override {
    return std::make_unique<CudaSlot>(gpu_, std::move(data), bytes, Memory::gpu);
  }

  std::unique_ptr<Digester> make_digester() override { return make_cuda_digester(gpu_); }

  std::shared_ptr<void> pin(std::span<std::byte> memory) override {
    return register_host_memory(gpu_, memory);
  }

  void make_room(std::int64_t bytes) override {
    const OnGpu on(gpu_);
    std::size_t available = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&available, &total), "asking how much memory is free");
    if (std::cmp_less(available, bytes)) {
      empty_torch_cache();
    }
  }

  std::shared_ptr<void> use_side_stream() override {
    if (!side_stream_) {
      side_stream_ = take_side_stream(gpu_);
    }
    return std::make_shared<OnSideStream>(gpu_, *side_stream_);
  }

  std::unique_ptr<Event> record_own() override {
    auto event = std::make_unique<CudaEvent>(gpu_);
    event->record(current_stream(gpu_));
    return event;
  }

 private:
  int gpu_;
  std::string uuid_;
  std::string pci_address_;
  std::optional<c10::Stream> side_stream_;  // always the same, since torch caches memory by stream
};

}  // namespace

std::shared_ptr<Device> open_cuda(int gpu) {
  int count = 0;
  if (const cudaError_t code = cudaGetDeviceCount(&count); code != cudaSuccess) {
    cudaGetLastError();
    throw UsageError(text("cannot use GPU ", gpu, ": ", cudaGetErrorString(code)));
  }
  if (gpu < 0 || gpu >= count) {
    throw UsageError(text("cannot use GPU ", gpu, ": this process sees ", count,
                          " of them; check CUDA_VISIBLE_DEVICES"));
  }
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    throw UsageError(text("cannot use GPU ", gpu,
                          ": this LibTorch has no CUDA; build weightcast against one that has"));
  }
  return std::make_shared<CudaDevice>(gpu);
}

std::string driver_version() {
  int version = 0;  // stays 0 without a driver
  check_cuda(cudaDriverGetVersion(&version), "asking about the driver");
  return version == 0 ? "" : text(version / 1000, '.', version % 1000 / 10);
}

std::vector<Setup::Gpu> list_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<Setup::Gpu> gpus;
  for (int gpu = 0; gpu < count; ++gpu) {
    const cudaDeviceProp properties = properties_of(gpu);
    gpus.push_back({uuid_of(properties), properties.name});
  }
  return gpus;
}

}  // namespace weightcast::device
