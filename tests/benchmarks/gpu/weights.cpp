#include "benchmarks/gpu/weights.hpp"

#include "benchmarks/gpu/ranks.hpp"

namespace weightcast::benchmark {
namespace {

constexpr std::int64_t kColumns = 4096;
/// One in a hundred of `Bench::random`'s values is above this: 2.326 standard deviations.
constexpr double kTopPercent = 2.326 * 0.02;

}  // namespace

Weights::Weights(const Bench& bench, std::int64_t bytes, Change change)
    : bench_(bench), change_(change) {
  for (std::int64_t i = 0; i < bytes / bench.sizes.tensor; ++i) {
    tensors_.push_back(bench.empty({bench.sizes.tensor / 2 / kColumns, kColumns}));
    bench.operand(tensors_.back()).zero_();
  }
}

at::Tensor Weights::values(std::size_t index, Version version) const {
  const Shape shape = tensors_[index].sizes();
  if (change_ == Change::all) {
    return bench_.operand(bench_.random((version * tensors_.size()) + index, shape));
  }
  const at::Tensor base = bench_.operand(bench_.random(index, shape));
  return base.masked_fill_(base.gt(kTopPercent), version);
}

double Weights::sample(Version version, const std::function<void(Version)>& transfer) const {
  // Timing the writes only waits for them, so that the transfer's time leaves them out.
  std::ignore = time_call(bench_, [&] {
    for (std::size_t i = 0; own_rank() == 0 && i < tensors_.size(); ++i) {
      bench_.operand(tensors_[i]).copy_(values(i, version));
    }
  });
  meet();
  const double time = meet(time_call(bench_, [&] { transfer(version); }));
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    check_same(text("tensor ", i, " of version ", version), bench_.operand(tensors_[i]),
               values(i, version));
  }
  meet();  // The next copy has the GPU to itself.
  return time;
}

Measurement Weights::time(const std::function<void(Version)>& transfer) const {
  const std::int64_t count = std::ssize(tensors_);
  const Work copy = bench_.copies(own_rank() == 0 ? count : 0, bench_.sizes.tensor);
  Version version = 0;
  meet();
  return measure(
      count * bench_.sizes.tensor, bench_.sizes.model_samples,
      [&] { return sample(++version, transfer); },
      [&] { return own_rank() == 0 ? time_kernels(bench_, copy) : 0; });
}

}  // namespace weightcast::benchmark
