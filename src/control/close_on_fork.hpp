// A forked child, such as a data loader's worker, inherits its parent's sockets. If it kept them
// open, the peers would not notice when the parent dies.
#pragma once

namespace weightcast::control {

/// While it lives, a forked child gets /dev/null in place of `descriptor`.
class CloseOnFork {
 public:
  explicit CloseOnFork(int descriptor);
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;
  ~CloseOnFork();

 private:
  int descriptor_;
};

}  // namespace weightcast::control
