// The threads of `serve()` and `update_async`, whose updates run beside the program's own work.
#pragma once

namespace weightcast::runtime {

/// Marks the calling thread as a background thread while the scope lives. The copies and layouts of
/// its updates then run on the device's side stream.
class BackgroundScope {
 public:
  BackgroundScope();
  BackgroundScope(const BackgroundScope&) = delete;
  BackgroundScope& operator=(const BackgroundScope&) = delete;
  ~BackgroundScope();
};

[[nodiscard]] bool is_background_thread();

}  // namespace weightcast::runtime
