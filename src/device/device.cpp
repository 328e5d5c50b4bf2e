#include "device/device.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/cuda.hpp"
#include "kernels/digest.hpp"
#include "weightcast/error.hpp"

namespace weightcast::device {
namespace {

constexpr const char* kNoGpu = "GPU memory was used on a rank that has no GPU; set Options::gpu";

c10::DataPtr allocate_on_host(std::size_t bytes) {
  try {
    return c10::GetCPUAllocator()->allocate(bytes);
  } catch (const c10::Error& error) {
    throw AllocationFailure(error.what_without_backtrace());
  }
}

class HostEvent final : public Event {
 public:
  bool done() override { return true; }
};

/// A point in the current stream of a foreign device, and another event.
class ForeignEvent final : public Event {
 public:
  ForeignEvent(c10::Device device, std::unique_ptr<Event> other)
      : device_(device), event_(device.type()), other_(std::move(other)) {
    try {
      event_.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    } catch (const c10::Error& error) {
      fail(error);
    }
  }

  bool done() override try {
    return other_->done() && event_.query();
  } catch (const c10::Error& error) {
    fail(error);
  }

 private:
  [[noreturn]] void fail(const c10::Error& error) const {
    throw Failure(text("waiting for ", device_, " failed: ", error.what_without_backtrace()));
  }

  c10::Device device_;
  c10::Event event_;
  std::unique_ptr<Event> other_;
};

class HostSlot final : public Slot {
 public:
  HostSlot(std::shared_ptr<std::byte> data, kernels::Stores stores)
      : data_(std::move(data)), stores_(stores) {}

  std::byte* data() override { return data_.get(); }
  void pack(const CopyTable& table) override {
    kernels::pack(host_copies(table), data(), table.host_digests, stores_);
  }
  void unpack(const CopyTable& table, const Await& /*await*/) override {
    kernels::unpack(host_copies(table), data(), table.host_digests);
  }
  bool idle() override { return true; }

 private:
  static std::span<const kernels::Copy> host_copies(const CopyTable& table) {
    if (!table.gpu.empty()) {
      throw UsageError(kNoGpu);
    }
    return table.host;
  }

  std::shared_ptr<std::byte> data_;
  kernels::Stores stores_;
};

class HostDigester final : public Digester {
 public:
  void add(std::span<const Term> terms) override {
    if (std::ranges::find(terms, Memory::gpu, &Term::memory) != terms.end()) {
      throw UsageError(kNoGpu);
    }
    for (const Term& term : terms) {
      scans_.push_back(kernels::scan(term.copy));
    }
  }

  std::uint64_t* add_words(std::size_t /*count*/) override { throw UsageError(kNoGpu); }
  const std::byte* keep(std::span<const std::byte> /*table*/) override { throw UsageError(kNoGpu); }

  std::vector<kernels::Scan> collect_scans(const Await& /*await*/) override {
    return std::exchange(scans_, {});
  }

 private:
  std::vector<kernels::Scan> scans_;
};

class HostDevice final : public Device {
 public:
  [[nodiscard]] std::string identity() const override { return {}; }

  std::unique_ptr<Slot> make_slot(std::size_t bytes, Memory memory) override {
    if (memory == Memory::gpu) {
      throw UsageError(kNoGpu);
    }
    const auto owner = std::make_shared<c10::DataPtr>(allocate_on_host(bytes));
    return std::make_unique<HostSlot>(
        std::shared_ptr<std::byte>(owner, static_cast<std::byte*>(owner->get())),
        kernels::Stores::cached);
  }

  Export make_export(std::size_t bytes) override { return make_segment(bytes); }
  std::shared_ptr<std::byte> map(const Bytes& handle) override { return map_segment(handle); }
  std::unique_ptr<Slot> slot_over(std::shared_ptr<std::byte> data, std::size_t /*bytes*/) override {
    return std::make_unique<HostSlot>(std::move(data), kernels::Stores::streamed);
  }

  std::unique_ptr<Digester> make_digester() override { return std::make_unique<HostDigester>(); }

  std::unique_ptr<Event> record_own() override { return std::make_unique<HostEvent>(); }
};

}  // namespace

std::vector<std::uint64_t> Digester::collect(const Await& await) {
  std::vector<std::uint64_t> digests;
  std::ranges::transform(collect_scans(await), std::back_inserter(digests), &kernels::Scan::digest);
  return digests;
}

std::unique_ptr<Event> Device::record() {
  std::unique_ptr<Event> event = record_own();
  for (const c10::Device foreign : foreign_) {
    event = std::make_unique<ForeignEvent>(foreign, std::move(event));
  }
  return event;
}

void Device::also_record_on(c10::Device foreign) {
  if (std::ranges::find(foreign_, foreign) == foreign_.end()) {
    foreign_.push_back(foreign);
  }
}

std::shared_ptr<Device> open(std::optional<int> gpu) {
  return gpu ? open_cuda(*gpu) : std::make_shared<HostDevice>();
}

}  // namespace weightcast::device
