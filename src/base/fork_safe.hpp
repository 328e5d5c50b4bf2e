#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

namespace weightcast {

/// Makes an object that owns threads or sockets. A forked child never destroys its copy, because it
/// has none of those threads, and the sockets still serve its parent.
template <typename T>
[[nodiscard]] std::shared_ptr<T> make_fork_safe(auto&&... arguments) {
  return {new T(std::forward<decltype(arguments)>(arguments)...), [maker = getpid()](T* object) {
            if (getpid() == maker) {
              delete object;
            }
          }};
}

}  // namespace weightcast
