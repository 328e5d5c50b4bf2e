// Fills the buckets that a trainer rank sends whole, from its shards.
#pragma once

#include <cstdint>

#include "runtime/job.hpp"
#include "runtime/progress_thread.hpp"
#include "sender/quantising_source.hpp"

namespace weightcast::runtime {

class Packer {
 public:
  Packer(Job& job, ProgressThread& progress)
      : job_(job), progress_(progress), quantiser_(job.rank()) {}

  /// Adds the bucket's digest to `sum`, and the share of it that is of codes and scales to
  /// `quantised`. Both are complete once the job's sums have settled.
  void pack(const plan::BucketOp& op, device::Slot& slot, std::uint64_t& sum,
            std::uint64_t& quantised);
  /// Throws HookError if a GPU has met a NaN or an infinity in what it quantised. Call it before
  /// the vote, once the stream has finished.
  void confirm_finite() { quantiser_.confirm_finite(); }

 private:
  Job& job_;
  ProgressThread& progress_;
  sender::QuantisingSource quantiser_;
};

}  // namespace weightcast::runtime
