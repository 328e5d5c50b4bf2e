// What the threads of one process share on a GPU: the context's lock, graph capture, and memory.
#pragma once

#include <cstdint>

namespace weightcast::test::gpu_double {

/// Returns once no other thread holds the context's lock. CUDA does not say which calls need the
/// lock, so in the double all of them do.
void pass_context_lock();

/// Holds the context's lock until all streams have drained, as an allocation or a first launch
/// does.
void drain_under_context_lock();

/// For a call that invalidates a capture in global mode, unless this thread's mode is relaxed.
void check_capture_mode(const char* function);

/// Whether the driver has that much memory free.
[[nodiscard]] bool has_room_for(std::int64_t bytes);

/// After each test: ends any capture, and gives the GPU all of its memory again.
void reset_context();

}  // namespace weightcast::test::gpu_double
