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

void DigestSums::add(std::span<const BoundCopy> copies, std::span<const Share> shares) {
  std::vector<std::optional<std::size_t>> terms(copies.size());
  for (const Share& share : shares) {
    std::optional<std::size_t>& term = terms[share.copy];
    if (!term) {
      unlaunched_.push_back(copies[share.copy]);
      term = count_++;
    }
    terms_.push_back({*term, share.key, share.sum});
  }
  launch();
}

std::uint64_t* DigestSums::gpu_digests(std::size_t count, std::span<const Share> shares) {
  launch();  // so that the digester gets its terms in the order of their numbers
  for (const Share& share : shares) {
    terms_.push_back({count_ + share.copy, share.key, share.sum});
  }
  count_ += count;
  return digester_->add_words(count);
}

void DigestSums::move(std::span<const BoundCopy> copies, std::span<const Share> shares,
                      const std::function<void(const device::CopyTable&)>& transfer) {
  // The table has a list for each kind of memory, so each share gets its copy's index in one.
  std::vector<std::size_t> indices;
  std::size_t on_host = 0;
  for (const BoundCopy& copy : copies) {
    indices.push_back(copy.memory == device::Memory::host ? on_host++ : indices.size() - on_host);
  }
  std::vector<Share> host_shares;
  std::vector<Share> gpu_shares;
  for (const Share& share : shares) {
    (copies[share.copy].memory == device::Memory::host ? host_shares : gpu_shares)
        .push_back({indices[share.copy], share.key, share.sum});
  }

  device::CopyTable table = table_of(copies);
  std::vector<std::uint64_t> host_digests(host_shares.empty() ? 0 : on_host);
  table.host_digests = host_digests;
  if (!table.gpu.empty()) {
    table.gpu_digests = gpu_digests(table.gpu.size(), gpu_shares);
    table.keeper = digester_.get();
  }
  transfer(table);
  for (const Share& share : host_shares) {
    *share.sum += share.key * host_digests[share.copy];
  }
}

void DigestSums::pack(device::Slot& slot, std::span<const BoundCopy> copies,
                      std::span<const Share> shares) {
  move(copies, shares, [&](const device::CopyTable& table) { slot.pack(table); });
}

void DigestSums::unpack(device::Slot& slot, std::span<const BoundCopy> copies,
                        std::span<const Share> shares, const device::Await& await) {
  move(copies, shares, [&](const device::CopyTable& table) { slot.unpack(table, await); });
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
  const std::vector<std::uint64_t> digests = digester_->collect(await);
  count_ = 0;  // only now, so that `begin` replaces a digester whose memory is still in use
  for (const PendingTerm& pending : terms) {
    *pending.sum += pending.key * digests[pending.term];
  }
}

}  // namespace weightcast
