#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace weightcast::transport {

/// For memory that a peer or a kernel may still touch. It is not freed even as the process exits.
inline void keep_for_ever(std::shared_ptr<void> owner) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>();
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(owner));
}

}  // namespace weightcast::transport
