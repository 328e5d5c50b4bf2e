#include "support/gpu_double/stream.hpp"

#include <chrono>
#include <map>

#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {
namespace {

/// Long enough for a caller that does not wait for the stream to get ahead of it.
constexpr std::chrono::microseconds kStartDelay{100};

struct Streams {
  std::mutex mutex;
  std::map<cudaStream_t, std::shared_ptr<Stream>> live{{nullptr, std::make_shared<Stream>()}};
};

Streams& streams() {
  static auto* const instance = new Streams;
  return *instance;
}

}  // namespace

std::shared_ptr<Stream> Stream::find(cudaStream_t handle) {
  const std::scoped_lock lock(streams().mutex);
  const bool known = require(streams().live.contains(handle), "a stream is unknown or destroyed");
  return streams().live.at(known ? handle : nullptr);
}

cudaStream_t Stream::create() {
  auto stream = std::make_shared<Stream>();
  auto* const handle = reinterpret_cast<cudaStream_t>(stream.get());
  const std::scoped_lock lock(streams().mutex);
  streams().live[handle] = std::move(stream);
  return handle;
}

void Stream::destroy(cudaStream_t handle) {
  const std::shared_ptr<Stream> stream = find(handle);
  require(!stream->launching, "a stream was destroyed while NCCL was launching on it");
  stream->synchronize();
  const std::scoped_lock lock(streams().mutex);
  streams().live.erase(handle);
}

void Stream::synchronize_all() {
  std::unique_lock lock(streams().mutex);
  const auto live = streams().live;
  lock.unlock();
  for (const auto& [handle, stream] : live) {
    stream->synchronize();
  }
}

Stream::Stream() : worker_([this] { work(); }) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void Stream::enqueue(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(work));
  ++enqueued_;
  changed_.notify_all();
}

void Stream::submit(std::function<void()> work) {
  require(!launching, "a stream was used before ncclCommGetAsyncError showed its group launched");
  enqueue(std::move(work));
}

std::uint64_t Stream::mark() {
  const std::scoped_lock lock(mutex_);
  return enqueued_;
}

bool Stream::reached(std::uint64_t mark) {
  const std::scoped_lock lock(mutex_);
  return finished_ >= mark;
}

void Stream::await(std::uint64_t mark) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ >= mark; });
}

void Stream::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    const bool was_idle = queue_.empty();
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) {
      return;
    }
    std::function<void()> next = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (was_idle) {
      std::this_thread::sleep_for(kStartDelay);
    }
    next();
    next = nullptr;
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace weightcast::test::gpu_double
