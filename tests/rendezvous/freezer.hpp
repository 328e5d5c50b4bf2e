#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "weightcast/store.hpp"

namespace weightcast::test {

/// A proxy for a store, whose calls hang while it is frozen. It resumes them when it is destroyed.
class Freezer {
 public:
  Freezer() = default;
  Freezer(const Freezer&) = delete;
  Freezer& operator=(const Freezer&) = delete;
  ~Freezer() { thaw(); }

  [[nodiscard]] Store wrap(Store store) const {
    return c10::make_intrusive<Client>(std::move(store), is_frozen_);
  }
  void freeze() { *is_frozen_ = true; }
  void thaw() {
    *is_frozen_ = false;
    is_frozen_->notify_all();
  }

 private:
  using Flag = std::shared_ptr<std::atomic<bool>>;
  using Keys = std::vector<std::string>;
  using Value = std::vector<std::uint8_t>;

  class Client final : public c10d::Store {
   public:
    Client(weightcast::Store real, Flag is_frozen)
        : real_(std::move(real)), is_frozen_(std::move(is_frozen)) {}

    weightcast::Store clone() override { return c10::make_intrusive<Client>(real_, is_frozen_); }
    void set(const std::string& key, const Value& value) override { real().set(key, value); }
    Value compareSet(const std::string& key, const Value& old, const Value& next) override {
      return real().compareSet(key, old, next);
    }
    Value get(const std::string& key) override { return real().get(key); }
    std::int64_t add(const std::string& key, std::int64_t n) override { return real().add(key, n); }
    bool deleteKey(const std::string& key) override { return real().deleteKey(key); }
    bool check(const Keys& keys) override { return real().check(keys); }
    std::int64_t getNumKeys() override { return real().getNumKeys(); }
    void wait(const Keys& keys) override { real().wait(keys); }
    void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
      real().wait(keys, timeout);
    }

   private:
    c10d::Store& real() {
      is_frozen_->wait(true);
      return *real_;
    }

    weightcast::Store real_;
    Flag is_frozen_;
  };

  Flag is_frozen_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace weightcast::test
