#pragma once

#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "base/backoff.hpp"
#include "base/codec.hpp"
#include "control/secret.hpp"

namespace weightcast::transport {

/// The store that a backend is given. Values are encrypted, so a process without the job's secret
/// can neither read a rank's address nor replace it. Waits poll, so that they can be cancelled.
class SealedStore final : public c10d::Store {
 public:
  using Keys = std::vector<std::string>;
  using Value = std::vector<std::uint8_t>;

  /// `on_wait` ends a wait by throwing.
  SealedStore(c10::intrusive_ptr<c10d::Store> inner, std::string prefix, control::Secret secret,
              std::function<void()> on_wait)
      : inner_(std::move(inner)),
        prefix_(std::move(prefix)),
        secret_(std::move(secret)),
        on_wait_(std::move(on_wait)) {}

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<SealedStore>(inner_, prefix_, secret_, on_wait_);
  }
  void set(const std::string& key, const Value& value) override {
    inner_->set(key, seal(key, value));
  }
  Value get(const std::string& key) override {
    // The inner `get` would block if the key were deleted just before it. This call changes
    // nothing, and returns `guess` if the key is missing.
    const Value guess = to_value(encode(control::random_id()));
    while (true) {
      wait({key});
      if (const Value value = inner_->compareSet(key, guess, guess); value != guess) {
        return open(key, value);
      }
    }
  }
  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override {
    const Value before = expected.empty() ? expected : seal(key, expected);
    return open(key, inner_->compareSet(key, before, seal(key, desired)));
  }
  std::int64_t add(const std::string& key, std::int64_t value) override {
    return inner_->add(key, value);
  }
  bool deleteKey(const std::string& key) override { return inner_->deleteKey(key); }
  bool check(const Keys& keys) override { return inner_->check(keys); }
  std::int64_t getNumKeys() override { return inner_->getNumKeys(); }
  void wait(const Keys& keys) override {
    for (const Backoff backoff(std::chrono::milliseconds(20)); !check(keys); backoff.pause()) {
      on_wait_();
    }
  }
  void wait(const Keys& keys, const std::chrono::milliseconds& /*timeout*/) override { wait(keys); }

 private:
  static Value to_value(const Bytes& bytes) {
    const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
    return {first, first + bytes.size()};
  }
  [[nodiscard]] Value seal(const std::string& key, const Value& value) const {
    return to_value(secret_.encrypt(prefix_ + key, std::as_bytes(std::span(value))));
  }
  [[nodiscard]] Value open(const std::string& key, const Value& value) const {
    return to_value(secret_.decrypt(prefix_ + key, std::as_bytes(std::span(value))));
  }

  c10::intrusive_ptr<c10d::Store> inner_;  // which adds the prefix itself
  std::string prefix_;
  control::Secret secret_;
  std::function<void()> on_wait_;
};

}  // namespace weightcast::transport
