// A strict test double of NCCL and the CUDA runtime. A program that links it defines their
// functions itself, so the product runs against it unchanged. The rules follow NCCL's
// documentation and source. The running test fails if it:
// - makes a blocking communicator, reuses an id, or puts two ranks on one GPU;
// - uses a communicator or its stream before polling has shown that the last call finished;
// - calls from two threads at once, or without selecting the GPU;
// - mismatches the order, sizes or roots of transfers, or posts an empty one;
// - leaves a group open, puts more than 256 operations in one, or overlaps its buffers;
// - destroys a communicator that is not finalized, or does anything but abort after an error;
// - allocates, frees, queries or waits during a graph capture, outside relaxed mode;
// - exports memory that a handle would not cover alone, or opens its own process's handle;
// - frees memory that NCCL could still touch, or gives NCCL or a kernel unreachable memory.
//
// This header has its knobs, which act on this rank and last until the test ends.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace weightcast::test::gpu_double {

/// The GPU that tests use. Threads start on another, so that a call that selects none is caught.
inline constexpr int kGpu = 0;
inline constexpr int kOtherGpu = 1;

/// The next call of that function, such as "ncclSend" or "cudaMalloc", returns `code`. For
/// "ncclCommFinalize", `ncclInProgress` is a finalization that never ends. Two names stand for
/// work that NCCL does on a thread of its own: "bootstrap" makes a communicator, and "first
/// contact" connects the links that a group is the first to use.
void fail_next(const std::string& function, int code);

/// Likewise, once `spared` more calls of it have succeeded.
void fail_later(const std::string& function, int code, std::size_t spared);

/// Withdraws that function's failure, and says whether it was still to come.
bool call_off(const std::string& function);

/// Every communicator reports this error from now on, and its kernels exit with their work undone.
void inject_async_error(ncclResult_t code);

/// Cuts every communicator off, as this process's death would. Peers get `ncclRemoteError`, and
/// their kernels spin until they abort.
void drop_connections();

/// `tap` gets the bytes of each receive or broadcast that has arrived, before its kernel exits.
/// It does not get the single bytes of a handshake.
void tap_arrivals(const std::function<void(std::span<std::byte>)>& tap);

/// Ranks that call this with the same number have one GPU between them.
void share_gpu(int number = 0);

/// Does what the first launch of any kernel does: it holds the context's lock, and so every other
/// thread's CUDA calls, until all streams have drained. It counts as a call of "first launch".
void launch_for_the_first_time();

/// After `spared` more calls of that function, `action` runs inside the next one, before the call
/// takes the context's lock.
void during_later(const std::string& function, std::size_t spared, std::function<void()> action);

/// Says whether some other thread is capturing a graph in global mode, as `torch.cuda.graph` does.
void set_capturing(bool is_capturing);

/// Leaves the driver that much memory to give out, and more once torch's cache is emptied. Any
/// number of allocations fit if each of them does.
void fill_gpu(std::int64_t free_bytes, std::int64_t cached_bytes);

/// What the latest communicator was made with.
[[nodiscard]] ncclConfig_t last_config();

/// How often the running test has called that function.
[[nodiscard]] std::size_t calls(const std::string& function);

}  // namespace weightcast::test::gpu_double
