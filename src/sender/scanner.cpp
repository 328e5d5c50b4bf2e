#include "sender/scanner.hpp"

#include <map>
#include <set>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::sender {
namespace {

/// Enough to fill a GPU, and little enough for the host to report its progress in between.
constexpr std::int64_t kBytesPerScan = std::int64_t{256} << 20U;

std::string listed(const std::set<std::string>& names) {
  return abridged({names.begin(), names.end()}, 4);
}

std::string refusal_of(const std::map<std::string, std::set<std::string>>& refused, int rank) {
  std::string findings;
  for (const auto& [flaw, names] : refused) {
    findings += text(findings.empty() ? "" : ", and ", flaw, " in ", listed(names));
  }
  return text("rank ", rank, " of the trainer has ", findings,
              "; if training has diverged, go back to a checkpoint, and if a dtype is too narrow, "
              "use a wider one. Only a tensor that is meant to hold such values belongs in the "
              "Trainer's `non_finite`");
}

}  // namespace

Scanner::Scanner(Source& source, std::shared_ptr<device::Device> device, int rank)
    : source_(source),
      device_(std::move(device)),
      rank_(rank),
      exempt_(source.non_finite()),
      infinities_(source.size()) {}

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
    copy.kept = probe.kept.value_or(copy.packed);
    copy.is_scanned = probe.kept.has_value();
    bytes += copy.count * copy.packed_size;
    if (bytes >= kBytesPerScan || batch.back().temporary || &probe == &probes.back()) {
      digester_->add(std::exchange(batch, {}));
      bytes = 0;
      progress();
    }
  }
  source_.drop_computed();
}

std::vector<kernels::Scan> Scanner::settle(const device::Await& await) {
  std::vector<kernels::Scan> scans = digester_->collect_scans(await);
  is_unsettled_ = false;
  return scans;
}

void Scanner::judge(std::span<const plan::Probe> probes, std::span<const kernels::Scan> scans) {
  std::map<std::string, std::set<std::string>> refused;  // tensor names, by the kind of bad value
  std::map<plan::Index, kernels::Flaws> firsts;          // shards that are seen for the first time
  std::set<int> blamed;
  for (std::size_t i = 0; i < probes.size(); ++i) {
    const plan::Probe& probe = probes[i];
    const kernels::Flaws flaws = scans[i].flaws;
    const plan::Index entry = probe.copy.entry;
    const std::string& name = source_.part(entry).tensor.name;
    if (!probe.kept || (flaws != 0 && exempt_.contains(name))) {
      continue;
    }
    if (infinities_[entry] == Infinities::unknown) {
      firsts[entry] |= flaws;
    }
    if ((flaws & kernels::kNan) != 0) {
      refused["a NaN"].insert(name);
      blamed.insert(rank_);
    } else if ((flaws & kernels::kOverflow) != 0) {
      refused[text("a value that overflows ", *probe.kept)].insert(name);
      blamed.insert(probe.narrowed_by.value_or(rank_));
    } else if (flaws != 0 && (probe.must_be_finite || infinities_[entry] == Infinities::none)) {
      refused[probe.must_be_finite ? "an infinity, which cannot be quantised," : "a new infinity"]
          .insert(name);
      blamed.insert(rank_);
    }
  }

  std::set<std::string> accepted;
  for (const auto& [entry, flaws] : firsts) {
    if (flaws != kernels::kInfinite) {
      infinities_[entry] = Infinities::none;
    } else if (refused.empty()) {
      infinities_[entry] = Infinities::intended;
      accepted.insert(source_.part(entry).tensor.name);
    }
  }
  if (!refused.empty()) {
    // If only one engine's dtype is too narrow, blame that engine: it is dropped if it has just
    // joined.
    throw WeightsError(blamed.size() == 1 ? *blamed.begin() : rank_, refusal_of(refused, rank_));
  }
  if (!accepted.empty() && !std::exchange(has_warned_, true)) {
    log::warn(text("rank ", rank_, " sends the infinities in ", listed(accepted),
                   ", since they were there from the start"));
  }
}

}  // namespace weightcast::sender
