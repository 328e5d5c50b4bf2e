#pragma once

#include <memory>

#include "base/build_id.hpp"
#include "membership/rendezvous/backend.hpp"
#include "weightcast/store.hpp"

namespace weightcast::membership {

/// What `join_trainer` and `join_engine` put in a World. Tests give another host name or build.
[[nodiscard]] std::shared_ptr<World::Backend> store_backend(const Store& store, Member self,
                                                            const StoreOptions& options,
                                                            BuildId build = build_id());

}  // namespace weightcast::membership
