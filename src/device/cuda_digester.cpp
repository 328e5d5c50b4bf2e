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
    // At worst each term has a launch to itself, which takes a table and a scan.
    pool_.reserve(terms * (sizeof(Copy) + (2 * TablePool::kGranule)));
  }

  void add(std::span<const Term> terms) override {
    // Launch first, so that the GPU works while the host scans its own terms.
    PendingScan pending = launch(terms);
    for (const Term& term : terms) {
      if (term.memory == Memory::gpu) {
        batch_.pending.push_back({batch_.scans.size(), pending.sum++, pending.flaws++});
      }
      batch_.scans.push_back(term.memory == Memory::host ? kernels::scan(term.copy)
                                                         : kernels::Scan());
    }
  }

  std::vector<kernels::Scan> collect_scans(const Await& await) override {
    Batch batch = std::exchange(batch_, {});
    for (const std::size_t event : batch.events) {
      await(events_[event]);
    }
    for (const PendingScan& pending : batch.pending) {
      batch.scans[pending.term] = {*pending.sum, *pending.flaws};
    }
    return std::move(batch.scans);
  }

 private:
  /// A scan that the GPU has yet to deliver.
  struct PendingScan {
    std::size_t term = 0;
    const std::uint64_t* sum = nullptr;
    const kernels::Flaws* flaws = nullptr;
  };

  /// What has been added since the last `collect`.
  struct Batch {
    std::vector<kernels::Scan> scans;
    std::vector<PendingScan> pending;
    std::vector<std::size_t> events;  ///< one for each launch, since their streams may differ
  };

  /// Returns where the scans of the terms on the GPU will arrive, one after another.
  PendingScan launch(std::span<const Term> terms) {
    const auto count = std::ranges::count(terms, Memory::gpu, &Term::memory);
    if (count == 0) {
      return {};
    }
    const OnGpu on(gpu_);
    cudaStream_t stream = current_stream(gpu_);
    reuse_if_idle();
    if (recorded_ == events_.size()) {
      events_.emplace_back(gpu_);
    }

    const Mirrored<Copy> table = pool_.take<Copy>(count);
    // The flaws follow the sums, so that one copy clears both and one fetches both.
    const Mirrored<std::uint64_t> sums = pool_.take<std::uint64_t>(count + ((count + 1) / 2));
    const auto flaws_in = [&](std::uint64_t* it) {
      return reinterpret_cast<kernels::Flaws*>(it + count);
    };
    auto row = table.pinned.begin();
    for (const Term& term : terms) {
      if (term.memory == Memory::gpu) {
        *row++ = term.copy;
      }
    }
    std::ranges::fill(std::as_writable_bytes(sums.pinned), std::byte{});
    const auto argument =
        kernels::DigestLaunch::over(table.pinned, table.gpu, sums.gpu, flaws_in(sums.gpu));

    const std::size_t event = recorded_++;
    try {
      table.upload(stream);
      sums.upload(stream);
      check_cuda(kernels::enqueue(argument, stream), "launching the digest kernel");
      sums.download(stream);
    } catch (const Failure&) {
      events_[event].record(stream);  // Work already enqueued still uses the pool.
      throw;
    }
    events_[event].record(stream);
    batch_.events.push_back(event);
    return {0, sums.pinned.data(), flaws_in(sums.pinned.data())};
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
