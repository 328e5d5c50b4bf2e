// The threads of `serve()` and `update_async`, whose updates run beside the program's own work.
#pragma once

namespace weightcast::runtime {

/// Makes the calling thread one of those for the rest of its life. The copies and layouts of its
/// updates then go on the device's side stream.
void mark_background_thread();

[[nodiscard]] bool is_background_thread();

}  // namespace weightcast::runtime
