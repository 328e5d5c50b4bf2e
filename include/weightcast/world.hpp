// The processes that take part in updates.
#pragma once

#include <memory>

namespace weightcast {

/// A handle to a group of processes; copies share it. It serves one Broadcaster at a time, so make
/// a second World for a second model. `weightcast/mpi.hpp` and `weightcast/store.hpp` make them.
class World {
 public:
  /// For the library. A program calls `mpi_world`, `join_trainer` or `join_engine`.
  class Backend;
  explicit World(std::shared_ptr<Backend> backend);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

 private:
  friend class Broadcaster;
  friend class Group;
  std::shared_ptr<Backend> backend_;
};

}  // namespace weightcast
