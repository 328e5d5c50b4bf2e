#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "binding/binding.hpp"

namespace weightcast {

/// Adds digests to sums. On a GPU they are ready late, so a sum must stay put until `settle`.
class DigestSums {
 public:
  explicit DigestSums(std::shared_ptr<device::Device> device) : device_(std::move(device)) {}

  /// Forgets whatever a failure left unsettled.
  void begin();
  /// Does the same, and allocates for that many calls of `add`.
  void reserve(std::size_t digests);

  /// `sum` gains the digest times `key`, which is odd. Nothing is read until `launch`.
  void add(const BoundCopy& copy, std::uint64_t key, std::uint64_t& sum);
  /// Another sum gains the digest that was last added, which is taken only once.
  void add_again(std::uint64_t key, std::uint64_t& sum);
  /// Adds all of some tensors, and launches.
  void add_tensors(const std::string& name, const std::vector<at::Tensor>& tensors,
                   std::optional<int> gpu, std::uint64_t& sum);

  void launch();
  void settle(const device::Await& await);

 private:
  struct Share {
    std::size_t term;
    std::uint64_t key;
    std::uint64_t* sum;
  };

  std::shared_ptr<device::Device> device_;
  std::unique_ptr<device::Digester> digester_;
  std::vector<BoundCopy> unlaunched_;
  std::vector<Share> shares_;
};

}  // namespace weightcast
