#include "update/trainer/scanner.hpp"

#include <map>
#include <set>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::update {
namespace {

/// Enough to fill a GPU, and little enough for the host to report its progress in between.
constexpr std::int64_t kBytesPerScan = std::int64_t{256} << 20U;

std::string listed(const std::set<std::string>& names) {
  return abridged({names.begin(), names.end()}, 4);
}

}  // namespace

Scanner::Scanner(Source& source, std::shared_ptr<device::Device> device, int rank)
    : source_(source),
      device_(std::move(device)),
      rank_(rank),
      exempt_(source.non_finite()),
      has_been_finite_(source.size()) {}

void Scanner::begin(std::size_t probes) {
  if (!digester_ || is_unsettled_) {
    digester_ = device_->make_digester();
    is_unsettled_ = false;
  }
  digester_->reserve(probes);
}

void Scanner::launch(std::span<const plan::Probe> probes, const std::function<void()>& progress) {
  is_unsettled_ |= !probes.empty();
  std::vector<BoundCopy> batch;
  std::int64_t bytes = 0;
  for (const plan::Probe& probe : probes) {
    source_.find({&probe.copy, 1});
    kernels::Copy& copy = batch.emplace_back(source_.bind(probe.copy)).copy;
    copy.kept = probe.kept;
    copy.is_scanned = true;
    bytes += copy.count * copy.packed_size;
    if (bytes >= kBytesPerScan || &probe == &probes.back()) {
      digester_->add(std::exchange(batch, {}));
      bytes = 0;
      progress();
    }
  }
}

std::vector<kernels::Scan> Scanner::settle(const device::Await& await) {
  std::vector<kernels::Scan> scans = digester_->collect_scans(await);
  is_unsettled_ = false;
  return scans;
}

void Scanner::judge(std::span<const plan::Probe> probes, std::span<const kernels::Scan> scans) {
  std::map<std::string, std::set<std::string>> refused;  // tensors, by what they hold
  std::set<std::string> accepted;
  std::set<plan::Index> not_finite;
  for (std::size_t i = 0; i < probes.size(); ++i) {
    const kernels::Flaws flaws = scans[i].flaws;
    const plan::Index entry = probes[i].copy.entry;
    const TensorSpec& tensor = source_.part(entry).tensor;
    if (flaws == 0 || exempt_.contains(tensor.name)) {
      continue;
    }
    not_finite.insert(entry);
    if ((flaws & kernels::kNan) != 0) {
      refused["a NaN"].insert(tensor.name);
    } else if ((flaws & kernels::kOverflow) != 0) {
      refused[text("a value that overflows ", probes[i].kept)].insert(tensor.name);
    } else {
      (has_been_finite_[entry] ? refused["a new infinity"] : accepted).insert(tensor.name);
    }
  }
  for (const plan::Probe& probe : probes) {
    if (!not_finite.contains(probe.copy.entry)) {
      has_been_finite_[probe.copy.entry] = true;
    }
  }

  if (!refused.empty()) {
    std::string findings;
    for (const auto& [flaw, names] : refused) {
      findings += text(findings.empty() ? "" : ", and ", flaw, " in ", listed(names));
    }
    throw WeightsError(rank_, text("rank ", rank_, " of the trainer has ", findings,
                                   "; if training has diverged, go back to a checkpoint. Only a "
                                   "tensor that is meant to hold such values belongs in the "
                                   "Trainer's `non_finite`"));
  }
  if (!accepted.empty() && !std::exchange(has_warned_, true)) {
    log::warn(text("rank ", rank_, " sends the infinities in ", listed(accepted),
                   ", since they were there from the start"));
  }
}

}  // namespace weightcast::update
