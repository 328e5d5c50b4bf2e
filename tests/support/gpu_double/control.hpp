// A strict test double of NCCL and the CUDA runtime. A program that links it defines their
// functions itself, so the product runs against it unchanged. Breaking a rule fails the running
// test. docs/transports.md lists the rules.
//
// This header has its knobs, which act on this rank and last until the test ends.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string>

namespace weightcast::test::gpu_double {

/// The GPU that tests use. Threads start on another, so that a call that selects none is caught.
inline constexpr int kGpu = 0;
inline constexpr int kOtherGpu = 1;

/// The next call of that function, such as "ncclSend" or "cudaMalloc", returns `code`. For
/// "ncclCommFinalize", `ncclInProgress` is a finalization that never ends.
void fail_next(const std::string& function, int code);

/// Likewise, once `spared` more calls of it have succeeded.
void fail_later(const std::string& function, int code, std::size_t spared);

/// Withdraws that function's failure, and says whether it was still to come.
bool call_off(const std::string& function);

/// Every communicator reports this error from now on, and its kernels exit with their work undone.
void inject_async_error(ncclResult_t code);

/// Cuts every communicator off, as this process's death would. Peers get `ncclRemoteError`.
void drop_connections();

/// `tap` gets the bytes of each receive or broadcast that has arrived, before its kernel exits.
void tap_arrivals(const std::function<void(std::span<std::byte>)>& tap);

/// Ranks that call this with the same number have one GPU between them.
void share_gpu(int number = 0);

/// How often the running test has called that function.
[[nodiscard]] std::size_t calls(const std::string& function);

}  // namespace weightcast::test::gpu_double
