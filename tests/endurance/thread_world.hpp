// Test doubles for the channel and the transport, with threads as ranks. ThreadSanitizer cannot see
// into MPI, Gloo or a store, and sees all of these.
#pragma once

#include <memory>

#include "weightcast/world.hpp"

namespace weightcast::test {

class ThreadJob {
 public:
  explicit ThreadJob(int size);

  /// Each rank's World serves one Broadcaster.
  [[nodiscard]] World world(int rank) const;
  /// The others are told that it has died, and hear no more from it. It runs on.
  void declare_dead(int rank) const;

  class Fabric;

 private:
  std::shared_ptr<Fabric> fabric_;
};

}  // namespace weightcast::test
