#include "transport/flows.hpp"

#include <algorithm>
#include <functional>

#include "base/backoff.hpp"
#include "base/text.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {

bool Flow::will_fill(std::span<const std::byte> bytes) const {
  const std::span<const std::byte> rest = transfer.bytes.subspan(finished);
  const std::less<> before;
  return transfer.kind == Transfer::Kind::receive && !rest.empty() &&
         before(rest.data(), bytes.data() + bytes.size()) &&
         before(bytes.data(), rest.data() + rest.size());
}

std::span<std::byte> Flow::next_segment(std::size_t most) const {
  const std::span<std::byte> rest = transfer.bytes.subspan(started);
  const std::span<std::byte> bytes = rest.first(std::min(rest.size(), most));
  const auto is_late = [&](const auto& source) { return source->will_fill(bytes); };
  return std::ranges::any_of(sources, is_late) ? std::span<std::byte>() : bytes;
}

std::string Flow::describe() const {
  return text(transfer.kind == Transfer::Kind::send ? "sending to" : "receiving from", " rank ",
              transfer.peer);
}

FlowConnection::FlowConnection(const std::vector<int>& members, int rank) : rank_(rank) {
  const auto place = static_cast<std::size_t>(std::ranges::find(members, rank) - members.begin());
  previous_ = members[(place + members.size() - 1) % members.size()];
  next_ = members[(place + 1) % members.size()];
}

void FlowConnection::post(Round round) {
  round = admit(std::move(round));
  // Two ranks match their flows by order, so both must put the broadcasts in the same place.
  const auto broadcasts = std::ranges::stable_partition(
      round, [](const Transfer& it) { return it.kind != Transfer::Kind::broadcast; });
  rounds_.emplace_back();
  std::for_each(round.begin(), broadcasts.begin(), [&](const Transfer& it) { add(it); });
  for (const Transfer& broadcast : broadcasts) {
    for (const Transfer& hop : link_of_chain(broadcast, previous_, rank_, next_)) {
      add(hop);
    }
  }
}

std::size_t FlowConnection::poll() {
  established_ = true;  // pairs of ranks connect when they first have a flow
  const Clock::time_point heartbeats_due = Clock::now() + std::chrono::milliseconds(10);
  std::size_t completed = 0;
  for (bool moved = true; moved && completed == 0 && Clock::now() < heartbeats_due;) {
    moved = advance();
    while (!rounds_.empty() && std::ranges::all_of(rounds_.front(), &Flow::done)) {
      rounds_.pop_front();
      ++completed;
    }
  }
  return completed;
}

void FlowConnection::add(const Transfer& transfer) {
  auto flow = std::make_shared<Flow>(Flow{transfer});
  for (const auto& earlier : rounds_) {
    std::ranges::copy_if(earlier, std::back_inserter(flow->sources),
                         [&](const auto& other) { return other->will_fill(transfer.bytes); });
  }
  rounds_.back().push_back(flow);
  start(std::move(flow));
}

}  // namespace weightcast::transport
