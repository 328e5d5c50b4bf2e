#include "support/gpu_double/state.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <map>
#include <mutex>

namespace weightcast::test::gpu_double {
namespace {

struct Fault {
  int code;
  std::size_t spared;
};

struct Action {
  std::function<void()> run;
  std::size_t spared;
};

struct State {
  std::mutex mutex;
  std::map<std::string, Fault> faults;
  std::map<std::string, std::size_t> calls;
  std::map<std::string, Action> actions;
  std::optional<int> shared_gpu;
  std::function<void(std::span<std::byte>)> tap;
  std::map<std::uintptr_t, std::weak_ptr<Region>> regions;
};

/// Never destroyed, because streams may outlive `main`.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

void fail_test(const std::string& rule) { ADD_FAILURE() << "the GPU double objects: " << rule; }

void fail_next(const std::string& function, int code) { fail_later(function, code, 0); }

void fail_later(const std::string& function, int code, std::size_t spared) {
  const std::scoped_lock lock(state().mutex);
  state().faults[function] = {code, spared};
}

bool call_off(const std::string& function) {
  const std::scoped_lock lock(state().mutex);
  return state().faults.erase(function) > 0;
}

void during_later(const std::string& function, std::size_t spared, std::function<void()> action) {
  const std::scoped_lock lock(state().mutex);
  state().actions[function] = {std::move(action), spared};
}

void tap_arrivals(const std::function<void(std::span<std::byte>)>& tap) {
  const std::scoped_lock lock(state().mutex);
  state().tap = tap;
}

void note_arrival(std::span<std::byte> bytes) {
  const std::scoped_lock lock(state().mutex);
  if (state().tap && bytes.size() > 1) {
    state().tap(bytes);
  }
}

void share_gpu(int number) {
  const std::scoped_lock lock(state().mutex);
  state().shared_gpu = number;
}

std::size_t calls(const std::string& function) {
  const std::scoped_lock lock(state().mutex);
  return state().calls[function];
}

void reset_knobs() {
  const std::scoped_lock lock(state().mutex);
  state().faults.clear();
  state().calls.clear();
  state().actions.clear();
  state().shared_gpu.reset();
  state().tap = {};
}

std::optional<int> enter(const std::string& function) {
  std::unique_lock lock(state().mutex);
  ++state().calls[function];
  const auto action = state().actions.find(function);
  if (action != state().actions.end() && action->second.spared-- == 0) {
    const Action due = state().actions.extract(action).mapped();
    lock.unlock();
    due.run();
    lock.lock();
  }
  const auto fault = state().faults.find(function);
  if (fault == state().faults.end() || fault->second.spared-- > 0) {
    return std::nullopt;
  }
  return state().faults.extract(fault).mapped().code;
}

std::optional<int> enter_on_gpu(const std::string& function) {
  require(current_gpu() == kGpu, function, " was called without selecting the GPU");
  return enter(function);
}

int& current_gpu() {
  thread_local int gpu = kOtherGpu;
  return gpu;
}

std::int64_t gpu_serial() {
  const std::scoped_lock lock(state().mutex);
  return -state().shared_gpu.value_or(-getpid());
}

std::shared_ptr<Region> add_region(Region region) {
  const std::uintptr_t key = address(region.start);
  const std::shared_ptr<Region> added(new Region(std::move(region)), [key](Region* removed) {
    {
      const std::scoped_lock lock(state().mutex);
      const auto entry = state().regions.find(key);
      if (entry != state().regions.end() && entry->second.expired()) {
        state().regions.erase(entry);
      }
    }
    delete removed;
  });
  const std::scoped_lock lock(state().mutex);
  state().regions[key] = added;
  return added;
}

std::shared_ptr<Region> find_region(const void* start, std::size_t bytes) {
  std::shared_ptr<Region> region;
  {
    const std::scoped_lock lock(state().mutex);
    const auto after = state().regions.upper_bound(address(start));
    if (after != state().regions.begin()) {
      region = std::prev(after)->second.lock();
    }
  }
  const bool inside = region && address(start) + bytes <= address(region->start) + region->bytes;
  return inside ? region : nullptr;
}

bool on_gpu(const void* start, std::size_t bytes) {
  const auto region = find_region(start, bytes);
  return region && region->memory == device::Memory::gpu;
}

}  // namespace weightcast::test::gpu_double
