#include "control/address_book.hpp"

namespace weightcast::control {

AddressBook::AddressBook(const std::vector<MemberId>& founders)
    : founders_(static_cast<int>(founders.size())) {
  for (int rank = 0; rank < founders_; ++rank) {
    add(rank, founders[rank]);
  }
}

void AddressBook::expect(MemberId member) {
  const std::scoped_lock lock(mutex_);
  expected_.insert(member);
}

void AddressBook::add(int rank, MemberId member) {
  const std::scoped_lock lock(mutex_);
  expected_.erase(member);
  members_.emplace(rank, member);
  ranks_.emplace(member, rank);
}

void AddressBook::remove(MemberId member) {
  const std::scoped_lock lock(mutex_);
  expected_.erase(member);
  if (const auto entry = ranks_.extract(member)) {
    members_.erase(entry.mapped());
  }
}

bool AddressBook::expects(MemberId member) const {
  const std::scoped_lock lock(mutex_);
  return expected_.contains(member);
}

std::optional<int> AddressBook::rank_of(MemberId member) const {
  const std::scoped_lock lock(mutex_);
  const auto found = ranks_.find(member);
  return found == ranks_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<MemberId> AddressBook::member_at(int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = members_.find(rank);
  return found == members_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace weightcast::control
