#include "transport/common.hpp"

#include <mutex>
#include <utility>
#include <vector>

#include "base/failure.hpp"
#include "base/text.hpp"

namespace weightcast::transport {

Round admit(Round round) {
  std::erase_if(round, [](const Transfer& transfer) { return transfer.bytes.empty(); });
  if (round.size() > kMaxTransfersPerRound) {
    throw Failure(
        text("a round has ", round.size(), " transfers, and the limit is ", kMaxTransfersPerRound));
  }
  for (const Transfer& transfer : round) {
    if (transfer.bytes.size() > std::size_t{1} << 30U) {
      throw Failure(
          text("a transfer has ", transfer.bytes.size(), " bytes, and the limit is 1 GiB"));
    }
  }
  return round;
}

void keep_for_ever(std::shared_ptr<void> owner) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>();
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(owner));
}

}  // namespace weightcast::transport
