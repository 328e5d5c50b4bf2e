#include "transport/common.hpp"

#include <mutex>
#include <utility>
#include <vector>

#include "base/failure.hpp"
#include "base/limits.hpp"
#include "base/text.hpp"

namespace weightcast::transport {

Round admit(Round round) {
  std::erase_if(round, [](const Transfer& transfer) { return transfer.bytes.empty(); });
  if (round.size() > kMaxTransfersPerRound) {
    throw Failure(
        text("a round has ", round.size(), " transfers, and the limit is ", kMaxTransfersPerRound));
  }
  for (const Transfer& transfer : round) {
    if (std::ssize(transfer.bytes) > kMaxBucketBytes) {
      throw Failure(text("a transfer has ", transfer.bytes.size(), " bytes, and the limit is ",
                         kMaxBucketBytes));
    }
  }
  return round;
}

Round link_of_chain(const Transfer& broadcast, int previous, int rank, int next) {
  Round link;
  if (broadcast.peer != rank) {
    link.push_back({Transfer::Kind::receive, previous, broadcast.bytes});
  }
  if (broadcast.peer != next) {
    link.push_back({Transfer::Kind::send, next, broadcast.bytes});
  }
  return link;
}

void keep_for_ever(std::shared_ptr<void> owner) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>();
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(owner));
}

}  // namespace weightcast::transport
