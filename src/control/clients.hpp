#pragma once

#include <memory>

#include "control/c10d_call.hpp"

namespace weightcast::control {

/// Under a World's name, this has the keys by which its transport connects.
inline constexpr const char* kWireFolder = "wire";

/// Passes clients of a store from one user to the next. A new one looks up the server's name, which
/// can take seconds, and tries for minutes to reach a store that has gone. Copies share their
/// clients and keep the store alive. Any thread may call.
class Clients {
 public:
  using Client = c10::intrusive_ptr<c10d::Store>;

  explicit Clients(const Client& original);

  /// May block for ever, and throws what c10d throws.
  [[nodiscard]] Client take() const;
  void give_back(Client client) const;

 private:
  struct Pool;
  std::shared_ptr<Pool> pool_;
};

}  // namespace weightcast::control
