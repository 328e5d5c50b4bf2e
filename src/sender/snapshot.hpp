// The digests of a trainer rank's weights, as they were when an update began.
//
// One pass computes the digests for every guard: bad values are refused, the coordinator compares
// replicas and ties, and what is packed later must match what was read here.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "commit/messages.hpp"
#include "plan/untrained.hpp"
#include "sender/scanner.hpp"

namespace weightcast::sender {

using Probes = std::shared_ptr<const std::vector<plan::Probe>>;

class Snapshot {
 public:
  using Progress = std::function<void()>;

  /// `scanner` and `source` must outlive the snapshot. The constructor reads nothing.
  Snapshot(Probes probes, Scanner& scanner, const Source& source, int rank);

  [[nodiscard]] bool is_of(const Probes& probes) const { return probes == probes_; }
  [[nodiscard]] const Probes& probes() const { return probes_; }

  /// Begins to read the shards before `end` that it has not read yet.
  void launch(std::size_t end, const Progress& progress);
  /// Waits for the launched reads. It throws as `Scanner::judge` does, and if a probe no longer has
  /// its committed digest.
  void settle(const device::Await& await);

  // The rest need all shards to have been settled.
  [[nodiscard]] const std::vector<std::uint64_t>& digests() const { return digests_; }
  [[nodiscard]] commit::Comparisons comparisons(const plan::Roster& roster) const;
  /// A digest of the omitted tensors, which is the same whether or not this update omits them.
  [[nodiscard]] std::uint64_t digest_of(const plan::Omission& omission) const;
  /// Throws WeightsError unless `packed`, the digest of all that this rank packed without
  /// quantising it, is that of the snapshot.
  void confirm_packed(std::uint64_t packed, const device::Await& await, const Progress& progress);
  /// Reads all shards again, or only the quantised ones, and throws WeightsError if any differs.
  void confirm_unchanged(bool only_quantised, const device::Await& await, const Progress& progress);

 private:
  void check_committed(std::span<const plan::Probe> probes,
                       std::span<const kernels::Scan> scans) const;
  [[nodiscard]] WeightsError changed(const std::string& what) const;

  Probes probes_;
  Scanner& scanner_;
  const Source& source_;
  int rank_;
  std::size_t launched_ = 0;
  std::vector<std::uint64_t> digests_;  // of the probes that are settled
};

}  // namespace weightcast::sender
