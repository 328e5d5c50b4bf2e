#include "control/clients.hpp"

#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace weightcast::control {

struct Clients::Pool {
  Client original;
  std::mutex mutex;
  std::vector<Client> spares;
};

Clients::Clients(const Client& original) : pool_(std::make_shared<Pool>()) {
  pool_->original = original;
}

Clients::Client Clients::take() const {
  std::unique_lock lock(pool_->mutex);
  if (pool_->spares.empty()) {
    lock.unlock();
    return pool_->original->clone();
  }
  Client client = std::move(pool_->spares.back());
  pool_->spares.pop_back();
  return client;
}

void Clients::give_back(Client client) const {
  const std::scoped_lock lock(pool_->mutex);
  pool_->spares.push_back(std::move(client));
}

}  // namespace weightcast::control
