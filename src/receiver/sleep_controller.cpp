#include "receiver/sleep_controller.hpp"

#include <algorithm>
#include <iomanip>

#include "base/failure.hpp"
#include "binding/user_code.hpp"

namespace weightcast::receiver {
namespace {

Tensors operator+(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

SleepController::SleepController(Rank rank, Memory memory)
    : rank_(std::move(rank)), memory_(std::move(memory)) {
  if (!memory_.unmap != !memory_.map) {
    throw UsageError("give Rollout::memory both of unmap and map, or neither");
  }
}

void SleepController::sleep(int level) {
  if (level != 1 && level != 2) {
    throw UsageError(
        text("there is no sleep level ", level, "; 1 keeps the weights, 2 drops them"));
  }
  const std::scoped_lock lock(mutex_);
  settle_after([&] {
    rank_.engine.pause(rank_.engine.hold(), waiter());
    await_stream();
    put_away(level);
  });
}

void SleepController::wake_up(const std::vector<std::string>& tags) {
  for (const std::string& tag : tags) {
    if (tag != weights_.name && tag != kv_cache_.name) {
      throw UsageError(text("there is no tag ", std::quoted(tag),
                            ", so nothing was woken; use weights or kv_cache"));
    }
  }
  const auto is_due = [&](const Tag& tag) {
    return tag.asleep && (tags.empty() || std::ranges::count(tags, tag.name) > 0);
  };
  const std::scoped_lock lock(mutex_);
  settle_after([&] {
    if (is_due(weights_)) {
      regain(weights_);
      for (std::optional<OffloadStore>* store : {&contents_, &kept_}) {
        if (*store) {
          (*store)->put_back(for_events(waiter()));
        }
      }
      weights_.asleep = false;
    }
    if (is_due(kv_cache_)) {
      regain(kv_cache_);
      kv_cache_.asleep = false;
    }
  });
}

std::unique_lock<CheckedMutex> SleepController::lock_awake() {
  std::unique_lock lock(mutex_);
  if (weights_.asleep) {
    throw AsleepError("the weights are asleep; call wake_up({\"weights\"}) on that rank first");
  }
  return lock;
}

/// Every step that can be refused or run out of space comes before anything is released.
void SleepController::put_away(int level) {
  const Tensors kept = weights(true) + memory_.buffers;
  const Tensors contents = weights(false);
  Ranges weight_pages;
  check_can_release((kv_cache_.asleep ? Tensors() : memory_.kv_cache) +
                    (weights_.asleep ? Tensors() : kept + contents));
  if (!weights_.asleep) {
    weight_pages = own_pages(kept + contents);
    kept_.emplace(kept, weight_pages, rank_.device, rank_.gpu, for_events(waiter()));
    if (level == 1) {
      contents_.emplace(contents, weight_pages, rank_.device, rank_.gpu, for_events(waiter()));
    }
  }

  if (!kv_cache_.asleep) {
    rank_.engine.drop_caches();
    await_stream();
    release(kv_cache_, own_pages(memory_.kv_cache));
  }
  {
    const std::scoped_lock lock(rank_.buffers_mutex);
    rank_.target.free_shadows();
  }
  if (level == 2) {
    contents_.reset();
    if (rank_.target.drop()) {
      rank_.engine.lose_weights();
    }
  }
  if (!weights_.asleep) {
    release(weights_, std::move(weight_pages));
  }
}

Tensors SleepController::weights(bool frozen) const {
  Tensors tensors;
  for (const Target::Held& held : rank_.target.held()) {
    if ((held.frozen_entries > 0) == frozen) {
      tensors = std::move(tensors) + held.parameter.runtime;
    }
  }
  return tensors;
}

void SleepController::check_can_release(const Tensors& tensors) const {
  for (const at::Tensor& tensor : tensors) {
    check_reachable("a tensor of the engine", tensor, rank_.gpu);
    if (!tensor.is_cpu() && !memory_.unmap) {
      throw UsageError(
          "only the engine's allocator can release GPU memory; set unmap and map in "
          "Rollout::memory");
    }
  }
  if (rank_.source != nullptr && !tensors.empty() && rank_.source->shares_memory_with(tensors)) {
    throw UsageError("the engine shares memory with this rank's trainer, which sleep would erase");
  }
}

/// A tag whose hook fails is in no known state, so it counts as asleep until it is woken.
void SleepController::release(Tag& tag, Ranges pages) const {
  tag.asleep = tag.released = true;
  tag.pages = std::move(pages);
  receiver::release(tag.pages);
  if (memory_.unmap) {
    run_user_code(rank_.number, [&] { memory_.unmap(tag.name); }, "releasing ", tag.name);
  }
}

void SleepController::regain(Tag& tag) const {
  if (tag.released && memory_.map) {
    run_user_code(rank_.number, [&] { memory_.map(tag.name); }, "regaining ", tag.name);
  }
  tag.released = false;
  receiver::regain(tag.pages);
  await_stream();
}

void SleepController::await_stream() const { for_events(waiter())(*rank_.device.record()); }

void SleepController::settle_after(const std::function<void()>& change) {
  std::exception_ptr failure;
  try {
    outside_update(rank_.number, text("rank ", rank_.number), change);
  } catch (...) {
    failure = std::current_exception();
  }
  if (!weights_.asleep) {
    contents_.reset();
    kept_.reset();
  }
  rank_.engine.set_asleep(weights_.asleep || kv_cache_.asleep);
  rank_.engine.back_out();
  if (failure) {
    std::rethrow_exception(failure);
  }
}

Wait SleepController::waiter() const {
  return wait_with_timeout(rank_.number, rank_.timeout,
                           "for a step or for its GPU; sleep and wake outside the gate",
                           rank_.on_wait);
}

}  // namespace weightcast::receiver
