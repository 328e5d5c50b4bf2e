#include "sender/computed_shards.hpp"

namespace weightcast::sender {

void ComputedShards::expect(const std::vector<plan::Index>& reads, Room room) {
  *this = {};
  room_ = room;
  for (std::size_t read = reads.size(); read-- > 0;) {
    reads_[reads[read]].push_back(read);
  }
}

void ComputedShards::finish_read(plan::Index entry) {
  const auto reads = reads_.find(entry);
  if (reads == reads_.end()) {
    return;
  }
  reads->second.pop_back();
  if (reads->second.empty()) {
    reads_.erase(reads);
    drop(entry);
  } else if (const auto result = results_.find(entry); result != results_.end()) {
    by_next_read_.erase({std::exchange(result->second.next_read, reads->second.back()), entry});
    by_next_read_.emplace(reads->second.back(), entry);
  }
}

const Binding* ComputedShards::find(plan::Index entry) const {
  const auto result = results_.find(entry);
  return result == results_.end() ? nullptr : &result->second.binding;
}

void ComputedShards::make_room() {
  while (results_.size() > room_.count && bytes_ > room_.bytes) {
    drop(by_next_read_.rbegin()->second);
  }
}

void ComputedShards::keep(plan::Index entry, Binding binding, std::int64_t bytes) {
  const auto reads = reads_.find(entry);
  const std::size_t next_read = reads == reads_.end() ? never_-- : reads->second.back();
  by_next_read_.emplace(next_read, entry);
  bytes_ += bytes;
  results_.emplace(entry, Result{std::move(binding), bytes, next_read});
}

void ComputedShards::drop(plan::Index entry) {
  if (const auto result = results_.find(entry); result != results_.end()) {
    by_next_read_.erase({result->second.next_read, entry});
    bytes_ -= result->second.bytes;
    results_.erase(result);
  }
}

}  // namespace weightcast::sender
