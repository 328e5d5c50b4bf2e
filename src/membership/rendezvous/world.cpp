#include "weightcast/world.hpp"

#include "membership/rendezvous/backend.hpp"

namespace weightcast {

World::World(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

int World::rank() const { return backend_->rank(); }
int World::size() const { return backend_->size(); }

}  // namespace weightcast
