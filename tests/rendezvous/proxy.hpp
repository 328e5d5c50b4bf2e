// A link between an engine and trainer rank 0 that a test can break.
#pragma once

#include <atomic>
#include <list>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/failure.hpp"
#include "rendezvous/ranks.hpp"

namespace weightcast::test {

/// Forwards connections on loopback to the trainer rank 0 that has its record in `real`.
class Proxy {
 public:
  explicit Proxy(const Store& real) {
    record_ = await_record(real);
    const control::Address target = std::exchange(record_.address, listener_->local_address());
    put_record(store, record_);
    thread_ = std::jthread([this, target](const std::stop_token& stop) { run(stop, target); });
  }

  /// Closes the present connections, and goes on accepting new ones.
  void reset() { must_reset_ = true; }
  /// Closes the present connections, and refuses new ones.
  void refuse() { must_refuse_ = true; }
  /// From now on, the record in `store` changes as a running rank 0's does.
  void keep_rewriting() { must_rewrite_ = true; }
  /// Meanwhile nothing passes, and neither end is told.
  void cut(bool is_cut) { is_cut_ = is_cut; }

  /// The ranks that join through this store go through the proxy.
  Store store = c10::make_intrusive<c10d::HashStore>();

 private:
  using Link = std::pair<control::Socket, control::Socket>;

  static void forward(const control::Socket& from, const control::Socket& to) {
    std::array<std::byte, 65536> buffer{};
    std::span<const std::byte> rest(buffer.data(), from.receive(buffer));
    while (!rest.empty()) {
      rest = rest.subspan(to.send(rest));
    }
  }

  void run(const std::stop_token& stop, const control::Address& target) {
    for (std::list<Link> links; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
      if (must_rewrite_) {
        ++record_.rewrites;
        put_record(store, record_);
      }
      if (must_refuse_) {
        listener_.reset();
        links.clear();
      }
      if (is_cut_ || !listener_) {
        continue;
      }
      if (must_reset_.exchange(false)) {
        links.clear();
      }
      if (std::optional<control::Socket> near = listener_->accept()) {
        if (std::optional<control::Socket> far = control::Socket::reach(target)) {
          links.emplace_back(std::move(*near), std::move(*far));
        }
      }
      links.remove_if([](const Link& link) {
        try {
          forward(link.first, link.second);
          forward(link.second, link.first);
          return false;
        } catch (const Failure&) {
          return true;
        }
      });
    }
  }

  std::optional<control::Socket> listener_ = control::Socket::listen({"127.0.0.1"});
  LeaderRecord record_;
  std::atomic<bool> must_refuse_ = false;
  std::atomic<bool> must_rewrite_ = false;
  std::atomic<bool> is_cut_ = false;
  std::atomic<bool> must_reset_ = false;
  std::jthread thread_;
};

}  // namespace weightcast::test
