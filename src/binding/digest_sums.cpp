#include "binding/digest_sums.hpp"

#include <utility>

#include "layout/views.hpp"

namespace weightcast {

void DigestSums::begin() {
  if (!digester_ || !terms_.empty()) {
    digester_ = device_->make_digester();
  }
  unlaunched_.clear();
  terms_.clear();
}

void DigestSums::reserve(std::size_t digests) {
  begin();
  digester_->reserve(digests);
}

void DigestSums::add(const BoundCopy& copy, std::uint64_t key, std::uint64_t& sum) {
  unlaunched_.push_back(copy);
  terms_.push_back({terms_.empty() ? 0 : terms_.back().term + 1, key, &sum});
  if (copy.temporary) {
    launch();  // so that temporaries do not pile up
  }
}

void DigestSums::add_again(std::uint64_t key, std::uint64_t& sum) {
  terms_.push_back({terms_.back().term, key, &sum});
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
  for (const PendingTerm& pending : terms) {
    *pending.sum += pending.key * digests[pending.term];
  }
}

}  // namespace weightcast
