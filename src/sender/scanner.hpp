// Reads a trainer's shards for their digests, and refuses values that must not be served.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/name_set.hpp"
#include "plan/probes.hpp"
#include "sender/source.hpp"

namespace weightcast::sender {

/// A scanner lives as long as its source, and remembers which shards held infinities at first. A
/// checkpoint may hold them on purpose, as bounds or masks, so only later ones are refused.
class Scanner {
 public:
  /// `source` must outlive the scanner.
  Scanner(Source& source, std::shared_ptr<device::Device> device, int rank);

  /// Discards any scans that a failure left pending, and allocates for that many probes.
  void begin(std::size_t probes);
  /// Host shards have been read when this returns. GPU work is left on the current stream.
  void launch(std::span<const plan::Probe> probes, const std::function<void()>& progress);
  /// One scan for each probe since the last call.
  [[nodiscard]] std::vector<kernels::Scan> settle(const device::Await& await);

  /// Throws WeightsError for a NaN, a new infinity or an overflow. The probes of one shard are all
  /// given together.
  void judge(std::span<const plan::Probe> probes, std::span<const kernels::Scan> scans);

 private:
  enum class Infinities : std::uint8_t { unknown, none, intended };

  Source& source_;
  std::shared_ptr<device::Device> device_;
  int rank_;
  NameSet exempt_;
  std::unique_ptr<device::Digester> digester_;
  bool is_unsettled_ = false;
  std::vector<Infinities> infinities_;  // for each shard
  bool has_warned_ = false;
};

}  // namespace weightcast::sender
