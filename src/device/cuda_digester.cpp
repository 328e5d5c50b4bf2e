#include "device/cuda_digester.hpp"

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "device/cuda_call.hpp"
#include "device/table_pool.hpp"
#include "kernels/digest.hpp"
#include "kernels/launch.hpp"

namespace weightcast::device {
namespace {

using kernels::Copy;

class CudaDigester final : public Digester {
 public:
  explicit CudaDigester(int gpu) : gpu_(gpu), pool_(gpu) {}

  void reserve(std::size_t terms) override {
    // At worst each term has a launch to itself, which takes a table and a sum.
    pool_.reserve(terms * (sizeof(Copy) + (2 * TablePool::kGranule)));
  }

  void add(std::span<const Term> terms) override {
    // The GPU works while the host does.
    const std::uint64_t* sum = launch(terms);
    for (const Term& term : terms) {
      if (term.memory == Memory::gpu) {
        batch_.late.push_back({.term = batch_.digests.size(), .sum = sum++});
      }
      batch_.digests.push_back(term.memory == Memory::host ? kernels::digest(term.copy) : 0);
    }
  }

  std::vector<std::uint64_t> collect(const Await& await) override {
    Batch batch = std::exchange(batch_, {});
    for (const std::size_t event : batch.events) {
      await(events_[event]);
    }
    for (const Late& late : batch.late) {
      batch.digests[late.term] = *late.sum;
    }
    return std::move(batch.digests);
  }

 private:
  /// A digest that the GPU has yet to deliver.
  struct Late {
    std::size_t term;
    const std::uint64_t* sum;
  };

  /// What has been added since the last `collect`.
  struct Batch {
    std::vector<std::uint64_t> digests;
    std::vector<Late> late;
    std::vector<std::size_t> events;  ///< one for each launch, since their streams may differ
  };

  /// Returns where the digests of the terms on the GPU will arrive.
  const std::uint64_t* launch(std::span<const Term> terms) {
    const auto count = std::ranges::count(terms, Memory::gpu, &Term::memory);
    if (count == 0) {
      return nullptr;
    }
    const OnGpu on(gpu_);
    cudaStream_t stream = current_stream(gpu_);
    reuse_if_idle();
    if (recorded_ == events_.size()) {
      events_.emplace_back(gpu_);
    }

    const Mirrored<Copy> table = pool_.take<Copy>(count);
    const Mirrored<std::uint64_t> sums = pool_.take<std::uint64_t>(count);
    auto row = table.pinned.begin();
    for (const Term& term : terms) {
      if (term.memory == Memory::gpu) {
        *row++ = term.copy;
      }
    }
    std::ranges::fill(sums.pinned, 0);
    const auto argument = kernels::DigestLaunch::over(table.pinned, table.gpu, sums.gpu);

    const std::size_t event = recorded_++;
    try {
      table.upload(stream);
      sums.upload(stream);
      check_cuda(kernels::enqueue(argument, stream), "launching the digest kernel");
      sums.download(stream);
    } catch (const Failure&) {
      events_[event].record(stream);  // What did reach the stream still uses the pool.
      throw;
    }
    events_[event].record(stream);
    batch_.events.push_back(event);
    return sums.pinned.data();
  }

  /// After a `collect` that threw, the GPU may still be at work in the pool.
  void reuse_if_idle() {
    if (batch_.events.empty() &&
        std::ranges::all_of(std::span(events_).first(recorded_), &CudaEvent::done)) {
      pool_.reuse();
      recorded_ = 0;
    }
  }

  int gpu_;
  TablePool pool_;
  /// The first `recorded_` cover all work in the pool. The rest are spare.
  std::vector<CudaEvent> events_;
  std::size_t recorded_ = 0;
  Batch batch_;
};

}  // namespace

std::unique_ptr<Digester> make_cuda_digester(int gpu) {
  return std::make_unique<CudaDigester>(gpu);
}

}  // namespace weightcast::device
