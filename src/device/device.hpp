// Buffers and events. All GPU work goes on the calling thread's current stream, which orders it
// after whatever produced the weights and with the layouts' own kernels. Errors are Failures.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/segment.hpp"
#include "kernels/copy.hpp"

namespace weightcast::device {

enum class Memory : std::uint8_t { host, gpu };

/// A point in a stream. Any thread may query it.
class Event {
 public:
  virtual ~Event() = default;
  [[nodiscard]] virtual bool done() = 0;
};

/// Returns once the event is done, or throws. The caller owns the deadline.
using Await = std::function<void(Event&)>;

class Digester;

/// A bucket's copies, by where their tensors are. Each list is in bucket order.
struct CopyTable {
  std::vector<kernels::Copy> host;
  std::vector<kernels::Copy> gpu;
  /// If not empty, receives the digest of each copy in `host`, computed while copying.
  std::span<std::uint64_t> host_digests = {};
  /// If not null, the kernel adds the digest of each copy in `gpu` to its own word in GPU memory.
  std::uint64_t* gpu_digests = nullptr;
  /// If not null, keeps the kernel's table on the GPU. A slot by itself keeps only its last few.
  Digester* keeper = nullptr;
};

/// One buffer of the ring. `pack` and `unpack` need it idle, and are done with the table when they
/// return. GPU tensors must live until it is idle again.
class Slot {
 public:
  struct Needs {
    std::size_t copies = 0;     ///< the most in one table
    bool host_tensors = false;  ///< whether any table has some
  };

  virtual ~Slot() = default;

  [[nodiscard]] virtual std::byte* data() = 0;

  /// Allocates now what `pack` and `unpack` otherwise would. An allocation can fail, and on a GPU
  /// it holds up other threads' calls until all kernels have ended.
  virtual void reserve(const Needs& /*needs*/) {}

  /// Host tensors have been read when this returns.
  virtual void pack(const CopyTable& table) = 0;
  /// Host tensors have been written when this returns.
  virtual void unpack(const CopyTable& table, const Await& await) = 0;
  /// Whether the last `pack` or `unpack` has finished. Only then may others touch `data()`.
  [[nodiscard]] virtual bool idle() = 0;
};

/// Computes `kernels::scan` of runs of tensors, in order with the current stream's other work.
class Digester {
 public:
  struct Term {
    kernels::Copy copy;
    Memory memory;  ///< where its tensor is
    /// Owns the memory that the copy reads, if that is a temporary.
    std::shared_ptr<void> temporary = nullptr;
  };

  /// The room that `reserve` makes for tables, for each term.
  static constexpr std::size_t kTableBytesPerTerm = 256;

  virtual ~Digester() = default;

  /// Allocates now what other calls would, for that many terms between two calls of `collect`.
  virtual void reserve(std::size_t /*terms*/) {}

  /// Host tensors have been read when this returns. GPU tensors may be freed in stream order. If it
  /// throws, none of the terms count.
  virtual void add(std::span<const Term> terms) = 0;

  // These two serve a kernel that the caller launches on the current stream, before it calls any
  // other method. They give GPU memory that lasts until `collect`, and throw UsageError without a
  // GPU.

  /// Adds that many terms, and returns a zeroed word for each, to which the kernel adds its digest.
  [[nodiscard]] virtual std::uint64_t* add_words(std::size_t count) = 0;
  /// A replica of `table`, aligned to 16 bytes. It is uploaded unless the GPU has the same bytes.
  [[nodiscard]] virtual const std::byte* keep(std::span<const std::byte> table) = 0;

  /// One scan for each term since the last call, in order. The digester is then reusable, even if
  /// `await` threw.
  [[nodiscard]] virtual std::vector<kernels::Scan> collect_scans(const Await& await) = 0;
  /// Like `collect_scans`, but returns only the digests.
  [[nodiscard]] std::vector<std::uint64_t> collect(const Await& await);
};

class Device {
 public:
  virtual ~Device() = default;

  /// This GPU's UUID, which is unique in the cluster. Empty for the host.
  [[nodiscard]] virtual std::string identity() const = 0;

  /// How many NVLinks join this GPU to an NVSwitch, and so to every other GPU of its node.
  [[nodiscard]] virtual int switch_links() const { return 0; }

  /// `memory` is where the transport wants its buffers. The slot may outlive the device.
  [[nodiscard]] virtual std::unique_ptr<Slot> make_slot(std::size_t bytes, Memory memory) = 0;

  /// The device's own kind of memory, for other processes on this GPU or host to `map`.
  [[nodiscard]] virtual Export make_export(std::size_t bytes) = 0;
  [[nodiscard]] virtual std::shared_ptr<std::byte> map(const Bytes& handle) = 0;
  /// A slot over a part of exported or mapped memory.
  [[nodiscard]] virtual std::unique_ptr<Slot> slot_over(std::shared_ptr<std::byte> data,
                                                        std::size_t bytes) = 0;

  /// The digester may outlive the device.
  [[nodiscard]] virtual std::unique_ptr<Digester> make_digester() = 0;

  /// Pins host memory while the result lives, so that copies to the GPU run at full speed.
  [[nodiscard]] virtual std::shared_ptr<void> pin(std::span<std::byte> /*memory*/) {
    return nullptr;
  }

  /// Empties torch's cache if the GPU has fewer bytes free, for a library that allocates by itself.
  virtual void make_room(std::int64_t /*bytes*/) {}

  /// While the result lives, the calling thread's current stream is one of high priority that does
  /// not wait for the program's, and the thread may call CUDA while another captures a graph.
  /// Afterwards, the stream that was current before waits for what was put on that one.
  [[nodiscard]] virtual std::shared_ptr<void> use_side_stream() { return nullptr; }

  /// Marks the work now on the calling thread's current stream. Safe from any thread.
  [[nodiscard]] std::unique_ptr<Event> record();
  /// From now on `record` also marks the current stream of `foreign`, a torch device for which
  /// there are no kernels here. Call it before other threads use this device.
  void also_record_on(c10::Device foreign);

 private:
  [[nodiscard]] virtual std::unique_ptr<Event> record_own() = 0;

  std::vector<c10::Device> foreign_;
};

/// The CUDA device with that index, or the host. Throws UsageError if there is no such GPU, or if
/// weightcast or LibTorch was built without CUDA.
[[nodiscard]] std::shared_ptr<Device> open(std::optional<int> gpu);

}  // namespace weightcast::device
