#include "runtime/pipeline/packer.hpp"

#include "runtime/pipeline/waves.hpp"

namespace weightcast::runtime {

void Packer::pack(const plan::BucketOp& op, device::Slot& slot, std::uint64_t& sum,
                  std::uint64_t& quantised) {
  or_abort(progress_,
           [&] { quantiser_.pack(job_.sender()->source, op, slot, job_.sums(), sum, quantised); });
}

}  // namespace weightcast::runtime
