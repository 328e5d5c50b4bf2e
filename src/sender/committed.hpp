// Records the digests of a trainer rank's weights at the last commit, so that a catch-up can prove
// that it sends the same weights.
#pragma once

#include <cstdint>
#include <vector>

#include "sender/snapshot.hpp"

namespace weightcast::sender {

class Committed {
 public:
  /// A partial update leaves the record of the shards that its snapshot does not cover.
  void record(Version version, const Snapshot& snapshot, bool is_partial);

  [[nodiscard]] Version version() const { return version_; }
  /// Adds the probes with which a Snapshot proves that the weights are still those of `version()`.
  [[nodiscard]] Probes add_probes(const Probes& others) const;

 private:
  struct Record {
    Probes probes;
    std::vector<std::uint64_t> digests;
  };

  /// For each shard, its probes in the last record that has any.
  [[nodiscard]] std::vector<plan::Probe> latest_probes() const;

  Version version_ = 0;
  std::vector<Record> records_;  // from the last full update on
};

}  // namespace weightcast::sender
