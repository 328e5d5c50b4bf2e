#include "device/cuda_digester.hpp"

#include <optional>
#include <utility>

#include "device/cuda_call.hpp"
#include "device/table_pool.hpp"
#include "kernels/digest.hpp"
#include "kernels/launch.hpp"

namespace weightcast::device {
namespace {

using kernels::Copy;

static_assert(sizeof(kernels::TiledRun) <= Digester::kTableBytesPerTerm);

/// A run takes one more row of its table for each GiB. This many rows cover all of a GPU's memory.
constexpr std::size_t kRowsForLongRuns = 256;

/// A batch is the work between two calls of `collect` that succeed. All of it is in one order on
/// the GPU, whichever streams it is on, so one event and one download serve it.
class CudaDigester final : public Digester {
 public:
  explicit CudaDigester(int gpu) : gpu_(gpu), tables_(gpu), results_(gpu), latest_(gpu) {}

  void reserve(std::size_t terms) override {
    tables_.reserve((terms + kRowsForLongRuns) * kTableBytesPerTerm);
    // At worst each term has a launch to itself, whose sum and flaws fill one granule.
    results_.reserve(terms * TablePool::kGranule);
  }

  void add(std::span<const Term> terms) override {
    std::vector<Copy> on_gpu;
    for (const Term& term : terms) {
      if (term.memory == Memory::gpu) {
        on_gpu.push_back(term.copy);
      }
    }
    // Launch first, so that the GPU works while the host scans its own terms.
    Result result = on_gpu.empty() ? Result() : launch(on_gpu);
    for (const Term& term : terms) {
      if (term.memory == Memory::gpu) {
        expect(result.sum++, result.flaws++);
      } else {
        scans_.push_back(kernels::scan(term.copy));
      }
    }
  }

  std::uint64_t* add_words(std::size_t count) override {
    const OnGpu on(gpu_);
    const Mirrored<std::uint64_t> words = results_.take_zeroed<std::uint64_t>(count, enter());
    for (const std::uint64_t& word : words.pinned) {
      expect(&word, nullptr);
    }
    return words.gpu;
  }

  const std::byte* keep(std::span<const std::byte> table) override {
    const OnGpu on(gpu_);
    return tables_.keep(table, enter());
  }

  std::vector<kernels::Scan> collect_scans(const Await& await) override {
    std::vector<kernels::Scan> scans = std::exchange(scans_, {});
    const std::vector<Result> pending = std::exchange(pending_, {});
    if (stream_) {
      download();
      await(latest_);  // If this throws, the batch goes on, since the GPU may still be at work.
      stream_.reset();
    }
    for (const Result& result : pending) {
      scans[result.term] = {*result.sum, result.flaws != nullptr ? *result.flaws : 0};
    }
    results_.reuse();
    return scans;
  }

 private:
  /// Where a scan will arrive from the GPU.
  struct Result {
    std::size_t term = 0;
    const std::uint64_t* sum = nullptr;
    const kernels::Flaws* flaws = nullptr;
  };

  void expect(const std::uint64_t* sum, const kernels::Flaws* flaws) {
    pending_.push_back({scans_.size(), sum, flaws});
    scans_.emplace_back();
  }

  /// Returns the current stream, on which later work now follows all of the batch.
  cudaStream_t enter() {
    cudaStream_t stream = current_stream(gpu_);
    if (!stream_) {
      tables_.begin_batch();
    } else if (*stream_ != stream) {
      if (!is_marked_) {
        mark();
      }
      latest_.block(stream);
    }
    stream_ = stream;
    is_marked_ = false;
    return stream;
  }

  void mark() {
    latest_.record(stream_.value());
    is_marked_ = true;
  }

  /// Returns where the first scan will arrive. The others follow it.
  Result launch(std::span<const Copy> copies) {
    const OnGpu on(gpu_);
    cudaStream_t stream = enter();
    const std::size_t count = copies.size();
    // The flaws follow the sums.
    const auto sums = results_.take_zeroed<std::uint64_t>(count + ((count + 1) / 2), stream);
    const auto flaws_in = [&](std::uint64_t* it) {
      return reinterpret_cast<kernels::Flaws*>(it + count);
    };
    const kernels::TileTable tiles(copies);
    const kernels::ScanKernel kernel{.tiles = tiles.at(tables_.keep(tiles.bytes(), stream)),
                                     .sums = sums.gpu,
                                     .flaws = flaws_in(sums.gpu)};
    check_cuda(kernels::enqueue(kernel, stream), "launching the digest kernel");
    mark();  // now, so that another thread's `collect` does not wait for later work on this stream
    return {0, sums.pinned.data(), flaws_in(sums.pinned.data())};
  }

  void download() {
    const OnGpu on(gpu_);
    results_.download(enter());
    mark();
  }

  int gpu_;
  TableCache tables_;
  TablePool results_;
  std::optional<cudaStream_t> stream_;  ///< has the latest work of the batch, if there is any
  CudaEvent latest_;
  bool is_marked_ = false;  ///< whether `latest_` covers all of the batch
  std::vector<kernels::Scan> scans_;
  std::vector<Result> pending_;
};

}  // namespace

std::unique_ptr<Digester> make_cuda_digester(int gpu) {
  return std::make_unique<CudaDigester>(gpu);
}

}  // namespace weightcast::device
