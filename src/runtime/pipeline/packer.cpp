#include "runtime/pipeline/packer.hpp"

#include <vector>

#include "runtime/pipeline/waves.hpp"

namespace weightcast::runtime {

void Packer::pack(const plan::BucketOp& op, device::Slot& slot, std::uint64_t& sum,
                  std::uint64_t& quantised) {
  std::vector<BoundCopy> copies;
  or_abort(progress_, [&] { copies = quantiser_.bind(job_.sender()->source, op.packs); });
  std::vector<DigestSums::Share> shares;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const std::uint64_t key = key_of(op, op.packs[i]);
    shares.push_back({i, key, &sum});
    if (op.packs[i].quantised) {
      shares.push_back({i, key, &quantised});
    }
  }
  job_.sums().pack(slot, copies, shares);
}

}  // namespace weightcast::runtime
