#include "commit/simulation/network.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit::simulation {

void Network::send(int from, int to, Bytes bytes) {
  const int ticks = dice_.one_in(4) ? dice_.between(1, 2) : 0;
  links_[to][from].packets.push_back({from, std::move(bytes), now_ + (ticks * kTick)});
}

std::optional<Packet> Network::receive(int to) {
  Link* chosen = nullptr;
  int ready = 0;
  for (auto& [from, link] : links_[to]) {
    if (!link.packets.empty() && std::max(link.packets.front().due, link.held_until) <= now_ &&
        (from == to || (!is_isolated(from) && !is_isolated(to))) && dice_.one_in(++ready)) {
      chosen = &link;
    }
  }
  if (chosen == nullptr) {
    return std::nullopt;
  }
  Packet packet = std::move(chosen->packets.front());
  chosen->packets.pop_front();
  return packet;
}

void Network::delay(int from, int to, Time until) {
  Time& held_until = links_[to][from].held_until;
  held_until = std::max(held_until, until);
}

void Network::isolate(int rank, Time until) {
  isolated_until_[rank] = std::max(isolated_until_[rank], until);
}

bool Network::is_isolated(int rank) const {
  const auto found = isolated_until_.find(rank);
  return found != isolated_until_.end() && found->second > now_;
}

void Network::interrupt(int rank, Time until) {
  for (auto& [to, senders] : links_) {
    if (!senders.contains(rank)) {
      continue;
    }
    std::deque<Packet>& packets = senders[rank].packets;
    const auto unsent = packets.begin() + dice_.between(0, std::ssize(packets));
    if (until == kNever) {
      packets.erase(unsent, packets.end());
    } else if (unsent != packets.end()) {
      unsent->due = std::max(unsent->due, until);
    }
  }
}

}  // namespace weightcast::commit::simulation
