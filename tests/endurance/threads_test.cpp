// Whole jobs with every thread busy, for ThreadSanitizer. Ranks are threads, which meet at a
// HashStore and use the real control channel and TCP transport. Two more threads generate on each
// engine.
#include <ATen/ops/empty.h>

#include <atomic>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/throws.hpp"
#include "rendezvous/proxy.hpp"
#include "support/eventually.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {
namespace {

constexpr int kEngines = 3;
constexpr Version kUpdates = 20;

/// Every element holds the version. The sanitizer sees these loops, and would not see ATen's.
std::span<Version> elements_of(const at::Tensor& tensor) {
  return {static_cast<Version*>(tensor.data_ptr()), static_cast<std::size_t>(tensor.numel())};
}

at::Tensor make_weight() { return at::empty({1024}, at::kLong); }

/// Arrives in memory of its own, and is copied.
class Copied : public Layout {
 public:
  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    interfere();
    std::ranges::copy(elements_of(canonical[0]), elements_of(parameter.runtime[0]).begin());
  }

  std::function<void()> interfere = [] {};
};

class Engine {
 public:
  ~Engine() { service = {}; }  // before the weights and the cache go

  void join(const Store& store, int number, const Options& options) {
    Parameter copied = Parameter::from_shards("copied", {Shard::whole("copied", weights_[1])});
    copied.layout = layout;
    broadcaster.emplace(join_engine(store, {.engine = number}, patient()),
                        Rollout{.parameters = {Parameter::from_shards(
                                                   "plain", {Shard::whole("plain", weights_[0])}),
                                               copied},
                                .invalidate_caches = [this] { ++cache_; }},
                        options);
    service = broadcaster->serve({.on_error = [this](const Error& error) {
      dropped = dynamic_cast<const DroppedError*>(&error) != nullptr;
    }});
    for (std::jthread& thread : generators_) {
      thread = std::jthread(std::bind_front(&Engine::generate, this), broadcaster->gate());
    }
  }

  std::shared_ptr<Copied> layout = std::make_shared<Copied>();
  std::atomic<Version> last_seen = 0;  ///< used relaxed, so that the test's waits order nothing
  std::atomic<bool> dropped = false;
  std::atomic<int> shut_out = 0;
  std::optional<Broadcaster> broadcaster;
  std::jthread service;

 private:
  void generate(const std::stop_token& stop, const Gate& gate) {
    while (!stop.stop_requested()) {
      try {
        if (const auto step = gate.try_enter(5ms)) {
          std::this_thread::sleep_for(2ms);  // so that a pause has steps to wait for
          read(step->version());
        }
      } catch (const AsleepError&) {
        // The engine will be woken.
      } catch (const ClosedError&) {
        ++shut_out;
        return;
      }
      std::this_thread::sleep_for(200us);
    }
  }

  void read(Version version) {
    EXPECT_GT(cache_, 0);
    for (const at::Tensor& weight : weights_) {
      EXPECT_EQ(std::ranges::count(elements_of(weight), version), weight.numel());
    }
    last_seen.store(version, std::memory_order_relaxed);
  }

  Tensors weights_ = {make_weight(), make_weight()};
  int cache_ = 0;
  std::array<std::jthread, 2> generators_;
};

class Threads : public testing::TestWithParam<Mode> {
 protected:
  /// Unless the World is elastic, the first engine's control messages pass through the proxy.
  void join(std::optional<int> min_engines = std::nullopt, Seconds timeout = 30s) {
    options.min_engines = min_engines;
    options.timeout = timeout;
    std::vector<std::jthread> joining;
    joining.emplace_back([this] { start_trainer(kEngines); });
    proxy.emplace(store);
    for (int number = 0; number < kEngines; ++number) {
      const bool is_direct = number > 0 || is_elastic;
      joining.emplace_back(&Engine::join, &engines.at(number), is_direct ? store : proxy->store,
                           number, options);
    }
  }

  /// An earlier trainer lives on until this one has its engines.
  void start_trainer(int awaited) {
    trainer = Broadcaster(
        join_trainer(store, {.engines = awaited}, is_elastic ? elastic() : patient()),
        Trainer{.shards = {Shard::whole("plain", source), Shard::whole("copied", source)}},
        options);
  }

  Report update(Version version) {
    std::ranges::fill(elements_of(source), version);
    return trainer->update(version);
  }

  /// Spoils the source as soon as it is said to be free.
  Report update_async(Version version) {
    std::ranges::fill(elements_of(source), version);
    const PendingUpdate pending = trainer->update_async(version);
    pending.wait_source_free();
    std::ranges::fill(elements_of(source), -1);
    return pending.result();
  }

  /// Returns false if an engine was asleep.
  bool try_update(Version version) {
    try {
      update_async(version);
      return true;
    } catch (const AsleepError&) {
      return false;
    }
  }

  void await_steps_of(Version version) {
    for (const Engine& engine : engines) {
      EXPECT_TRUE(eventually([&] {
        return &engine == victim || engine.last_seen.load(std::memory_order_relaxed) == version;
      }));
    }
  }

  /// The second update loses the first engine, which relays to the others.
  void lose_an_engine(Seconds timeout, const std::function<void()>& befall) {
    std::atomic<bool> is_due = false;
    std::promise<void> gone;
    engines.front().layout->interfere = [&, is_gone = gone.get_future().share()] {
      if (is_due) {
        befall();
        is_gone.wait_for(30s);
      }
    };
    join(1, timeout);
    update(1);
    await_steps_of(1);

    victim = &engines.front();
    is_due = true;
    EXPECT_EQ(update_async(2).dropped.size(), 1);
    gone.set_value();
    EXPECT_EQ(update(3).engines, kEngines - 1);
    await_steps_of(3);
    victim->service.join();
    EXPECT_TRUE(victim->dropped);
    EXPECT_TRUE(eventually([&] { return victim->shut_out == 2; }));
  }

  Options options{.mode = GetParam(),
                  .share_rings = false,
                  .bucket_bytes = 1024,
                  .ring_slots = 4,
                  .join_timeout = 30s};
  bool is_elastic = false;
  Store store = c10::make_intrusive<c10d::HashStore>();
  std::optional<Proxy> proxy;
  std::array<Engine, kEngines> engines;
  Engine* victim = nullptr;
  at::Tensor source = make_weight();
  std::optional<Broadcaster> trainer;
};

TEST_P(Threads, GenerateThroughUpdatesAndChecks) {
  join();
  for (Version version = 1; version <= kUpdates; ++version) {
    update(version);
    trainer->check();
    await_steps_of(version);
  }
}

TEST_P(Threads, TheSourceChangesAsSoonAsItIsFree) {
  join();
  for (Version version = 1; version <= kUpdates; ++version) {
    update_async(version);
  }
  await_steps_of(kUpdates);
}

TEST_P(Threads, AFailedUpdateIsHealed) {
  engines.front().layout->interfere = [calls = 0]() mutable {
    if (++calls % 2 == 0) {
      throw std::runtime_error("as planned");
    }
  };
  join();
  for (Version version = 1; version < kUpdates; version += 2) {
    update(version);
    await_steps_of(version);
    EXPECT_THAT([&] { update_async(version + 1); }, throws<HookError>("as planned"));
  }
}

TEST_P(Threads, AnotherThreadReleasesSleepsAndWakes) {
  join();
  update(1);
  const std::jthread meddler([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      trainer->release();
      engines.front().broadcaster->release();
      engines.back().broadcaster->sleep(1);
      engines.back().broadcaster->wake_up();
      std::this_thread::sleep_for(10ms);
    }
  });
  Version version = 1;
  while (version < kUpdates) {
    version += try_update(version + 1) ? 1 : 0;
  }
  await_steps_of(version);
}

TEST_P(Threads, AnEngineWhoseConnectionIsResetIsDropped) {
  lose_an_engine(30s, [this] { proxy->reset(); });
}

TEST_P(Threads, AStuckEngineIsDropped) {
  lose_an_engine(2s, [] {});
}

TEST_P(Threads, AnEngineLeavesWhileItGenerates) {
  join();
  update(1);
  await_steps_of(1);
  victim = &engines.front();
  victim->service = {};
  victim->broadcaster->leave();
  EXPECT_EQ(update(2).engines, kEngines - 1);
  await_steps_of(2);
  EXPECT_TRUE(eventually([&] { return victim->shut_out == 2; }));
}

TEST_P(Threads, EnginesJoinLateAndLeaveWhileUpdatesRun) {
  is_elastic = true;
  join();
  std::future<void> visits = std::async(std::launch::async, [this] {
    for (int number = kEngines; number < kEngines + 4; ++number) {
      Engine late;
      late.join(store, number, options);
      EXPECT_TRUE(eventually([&] { return late.last_seen.load(std::memory_order_relaxed) > 0; }));
      late.service = {};
      late.broadcaster->leave();
    }
  });
  Version version = 0;
  while (visits.wait_for(1ms) != std::future_status::ready) {
    update(++version);
  }
  visits.get();
  EXPECT_EQ(update(++version).engines, kEngines);
  await_steps_of(version);
}

TEST_P(Threads, TrainersRestartWhileAnotherThreadReleasesSleepsAndWakes) {
  is_elastic = true;
  join();
  const std::jthread meddler([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) {
      engines.front().broadcaster->release();
      engines.back().broadcaster->sleep(1);
      engines.back().broadcaster->wake_up();
    }
  });
  for (Version version = 1; version <= 4; ++version) {
    if (version % 2 == 0) {
      trainer.reset();
    }
    start_trainer(kEngines);
    while (!try_update(version)) {
    }
    await_steps_of(version);
  }
}

INSTANTIATE_TEST_SUITE_P(Modes, Threads, testing::Values(Mode::in_place, Mode::staged),
                         [](const auto& mode) {
                           return mode.param == Mode::staged ? "Staged" : "InPlace";
                         });

}  // namespace
}  // namespace weightcast::test
