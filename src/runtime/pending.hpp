#pragma once

#include <atomic>
#include <future>

#include "weightcast/broadcaster.hpp"

namespace weightcast {

struct PendingUpdate::State {
  ~State();

  std::shared_future<void> source_free;
  std::shared_future<Report> report;
  std::atomic<bool> was_asked = false;
};

}  // namespace weightcast
