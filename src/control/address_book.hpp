#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "control/mailboxes.hpp"

namespace weightcast::control {

/// Which member has which rank, as far as this one knows. Any thread may call.
class AddressBook {
 public:
  /// These stay for good, and are listed by rank.
  explicit AddressBook(const std::vector<MemberId>& founders);

  /// Its mail waits until it is added or removed.
  void expect(MemberId member);
  void add(int rank, MemberId member);
  void remove(MemberId member);

  [[nodiscard]] bool is_founder(int rank) const { return rank < founders_; }
  [[nodiscard]] bool expects(MemberId member) const;
  [[nodiscard]] std::optional<int> rank_of(MemberId member) const;
  [[nodiscard]] std::optional<MemberId> member_at(int rank) const;

 private:
  int founders_;
  mutable std::mutex mutex_;
  std::set<MemberId> expected_;
  std::map<int, MemberId> members_;
  std::map<MemberId, int> ranks_;
};

}  // namespace weightcast::control
