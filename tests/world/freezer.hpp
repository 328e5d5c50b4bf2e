// Stands in for SIGSTOP, where ranks are threads.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

#include "weightcast/store.hpp"

namespace weightcast::world {

/// A way to a store. While it is frozen, those who use it neither send nor hear any mail, and see
/// no notice. It thaws when it is destroyed.
class Freezer {
 public:
  /// Each `set`, such as the ring of a bell, comes `set_delay` late.
  explicit Freezer(Store store, std::chrono::milliseconds set_delay = {})
      : store_(std::move(store)), set_delay_(set_delay) {}
  Freezer(const Freezer&) = delete;
  Freezer& operator=(const Freezer&) = delete;
  ~Freezer() { thaw(); }

  [[nodiscard]] Store store() const {
    return c10::make_intrusive<Client>(store_, is_frozen_, set_delay_);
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
    Client(weightcast::Store real, Flag is_frozen, std::chrono::milliseconds set_delay)
        : real_(std::move(real)), is_frozen_(std::move(is_frozen)), set_delay_(set_delay) {}

    weightcast::Store clone() override {
      return c10::make_intrusive<Client>(real_->clone(), is_frozen_, set_delay_);
    }
    void set(const std::string& key, const Value& value) override {
      std::this_thread::sleep_for(set_delay_);
      real().set(key, value);
    }
    Value compareSet(const std::string& key, const Value& old, const Value& next) override {
      return real().compareSet(key, old, next);
    }
    Value get(const std::string& key) override { return real().get(key); }
    std::int64_t add(const std::string& key, std::int64_t n) override { return real().add(key, n); }
    bool deleteKey(const std::string& key) override { return real().deleteKey(key); }
    bool check(const Keys& keys) override { return real().check(keys); }
    std::int64_t getNumKeys() override { return real().getNumKeys(); }
    Keys listKeys() override { return real().listKeys(); }
    void wait(const Keys& keys) override { real().wait(keys); }
    void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
      real().wait(keys, timeout);
    }
    void queuePush(const std::string& key, const Value& value) override {
      real().queuePush(key, value);
    }
    Value queuePop(const std::string& key, bool block) override {
      return real().queuePop(key, block);
    }
    std::int64_t queueLen(const std::string& key) override { return real().queueLen(key); }

   private:
    c10d::Store& real() {
      is_frozen_->wait(true);
      return *real_;
    }

    weightcast::Store real_;
    Flag is_frozen_;
    std::chrono::milliseconds set_delay_;
  };

  Store store_;
  std::chrono::milliseconds set_delay_;
  Flag is_frozen_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace weightcast::world
