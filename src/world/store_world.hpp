#pragma once

#include <memory>
#include <string>

#include "weightcast/store.hpp"
#include "world/backend.hpp"
#include "world/seating.hpp"

namespace weightcast::world {

/// What `join_trainer` and `join_engine` put in a World, for a process on that host.
[[nodiscard]] std::shared_ptr<World::Backend> store_backend(const Store& store, const Seat& seat,
                                                            const StoreOptions& options,
                                                            const std::string& host);

}  // namespace weightcast::world
