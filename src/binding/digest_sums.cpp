#include "binding/digest_sums.hpp"

#include <utility>

#include "layout/views.hpp"

namespace weightcast {

void DigestSums::begin() {
  if (!digester_ || count_ > 0) {
    digester_ = device_->make_digester();
  }
  unlaunched_.clear();
  terms_.clear();
  count_ = 0;
}

void DigestSums::reserve(std::size_t digests) {
  begin();
  digester_->reserve(digests);
}

void DigestSums::add(const BoundCopy& copy, std::uint64_t key, std::uint64_t& sum) {
  unlaunched_.push_back(copy);
  terms_.push_back({count_++, key, &sum});
  if (copy.temporary) {
    launch();  // so that temporaries do not pile up
  }
}

std::uint64_t* DigestSums::gpu_digests(std::size_t count, std::span<const Share> shares) {
  launch();  // so that the digester gets its terms in the order of their numbers
  for (const Share& share : shares) {
    terms_.push_back({count_ + share.copy, share.key, share.sum});
  }
  count_ += count;
  return digester_->add_words(count);
}

namespace {

void add_host_shares(std::span<const BoundCopy> copies, std::span<const DigestSums::Share> shares,
                     std::span<const std::uint64_t> host_digests) {
  std::vector<std::uint64_t> digests(copies.size());
  for (std::size_t i = 0, on_host = 0; on_host < host_digests.size(); ++i) {
    digests[i] = copies[i].memory == device::Memory::host ? host_digests[on_host++] : 0;
  }
  for (const DigestSums::Share& share : shares) {
    *share.sum += share.key * digests[share.copy];
  }
}

}  // namespace

void DigestSums::pack(device::Slot& slot, std::span<const BoundCopy> copies,
                      std::span<const Share> shares) {
  device::CopyTable table = table_of(copies);
  std::vector<std::uint64_t> digests(table.host.size());
  table.host_digests = digests;
  slot.pack(table);
  add_host_shares(copies, shares, digests);
  for (const Share& share : shares) {
    if (copies[share.copy].memory == device::Memory::gpu) {
      // From the tensor: a GPU reads later, when the slot may have moved on to another bucket.
      add(copies[share.copy], share.key, *share.sum);
    }
  }
  launch();
}

void DigestSums::unpack(device::Slot& slot, std::span<const BoundCopy> copies,
                        std::span<const Share> shares, const device::Await& await) {
  // A GPU must read the bucket before the slot counts as idle.
  for (const Share& share : shares) {
    if (copies[share.copy].memory == device::Memory::gpu) {
      add({as_packed(copies[share.copy].copy, slot.data()), device::Memory::gpu}, share.key,
          *share.sum);
    }
  }
  launch();
  device::CopyTable table = table_of(copies);
  std::vector<std::uint64_t> digests(shares.empty() ? 0 : table.host.size());
  table.host_digests = digests;
  slot.unpack(table, await);
  add_host_shares(copies, shares, digests);
}

void DigestSums::add_tensors(const std::string& name, const std::vector<at::Tensor>& tensors,
                             std::optional<int> gpu, std::uint64_t& sum) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].numel() > 0) {
      add(Binding(spec_of(name, tensors[i]), tensors[i], gpu).whole(), (2 * i) + 1, sum);
    }
  }
  launch();
}

void DigestSums::launch() {
  if (!unlaunched_.empty()) {
    digester_->add(unlaunched_);
    unlaunched_.clear();
  }
}

void DigestSums::settle(const device::Await& await) {
  const std::vector<PendingTerm> terms = std::exchange(terms_, {});
  count_ = 0;
  const std::vector<std::uint64_t> digests = digester_->collect(await);
  for (const PendingTerm& pending : terms) {
    *pending.sum += pending.key * digests[pending.term];
  }
}

}  // namespace weightcast
