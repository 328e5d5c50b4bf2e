#include "control/all_gather.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "base/backoff.hpp"
#include "base/codec.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::control {
namespace {

// Lets rank 0's news of who is absent arrive before the others give up too.
constexpr Seconds kGrace{1};

/// What rank 0 collected, with nothing in the place of an absent rank.
using Gathered = std::vector<std::optional<Bytes>>;

/// Thrown with this rank's objection, or on rank 0 with another's.
struct Objected : std::exception {
  explicit Objected(Bytes words) : bytes(std::move(words)) {}
  Bytes bytes;
};

/// Ranks from `size` on came late to the World, and have no part in this. Only rank 0 minds a death
/// other than its own: a rank may have ended over news that has yet to reach the rest.
std::optional<Envelope> receive_by(Channel& channel, Clock::time_point deadline, int rank, int size,
                                   const Objections& objections) {
  const int mourned = rank == 0 ? size : 1;
  const Backoff backoff;
  for (;; backoff.pause()) {
    while (std::optional<Envelope> envelope = channel.receive()) {
      if (envelope->is_peer_down && envelope->from < mourned) {
        throw Objected(objections.to_death(envelope->from));
      }
      if (!envelope->is_peer_down && envelope->from < size) {
        return envelope;
      }
    }
    if (Clock::now() >= deadline) {
      return std::nullopt;
    }
    if (std::optional<Bytes> bytes = objections.own()) {
      throw Objected(std::move(*bytes));
    }
  }
}

Gathered gather(Channel& channel, int size, Bytes own, Clock::time_point deadline,
                const Objections& objections) {
  Gathered gathered(size);
  gathered.front() = std::move(own);
  for (int count = 1; count < size; ++count) {
    std::optional<Envelope> envelope = receive_by(channel, deadline, 0, size, objections);
    if (!envelope) {
      break;
    }
    if (gathered[envelope->from]) {
      throw Objected(std::move(envelope->bytes));
    }
    gathered[envelope->from] = std::move(envelope->bytes);
  }
  return gathered;
}

std::vector<Bytes> spread_objection(Channel& channel, int rank, int size, const Bytes& objection) {
  if (rank != 0) {
    channel.send(0, objection);
  }
  for (int other = 1; rank == 0 && other < size; ++other) {
    channel.send(other, encode(Gathered(size, objection)));
  }
  flush(channel, kGrace);
  return {static_cast<std::size_t>(size), objection};
}

}  // namespace

std::vector<Bytes> all_gather(Channel& channel, int rank, int size, Bytes own, Seconds patience,
                              const Objections& objections) {
  const auto lost = [&](int culprit, const std::string& who) {
    return LostRankError(culprit, text(who, " did not join within ", patience.count(),
                                       " s; check that every rank makes a Broadcaster"));
  };

  Gathered gathered;
  try {
    if (rank == 0) {
      gathered = gather(channel, size, std::move(own), deadline_in(patience), objections);
    } else {
      channel.send(0, std::move(own));
      const auto envelope =
          receive_by(channel, deadline_in(patience + kGrace), rank, size, objections);
      if (!envelope) {
        throw lost(0, "rank 0, or a rank that it waits for,");
      }
      gathered = decode<Gathered>(envelope->bytes);
    }
  } catch (const Objected& objected) {
    return spread_objection(channel, rank, size, objected.bytes);
  }

  std::vector<std::string> absent;
  for (std::size_t other = 0; other < gathered.size(); ++other) {
    if (!gathered[other]) {
      absent.push_back(text("rank ", other));
    }
  }
  // Manifests are large, so they spread down a tree. With ranks absent the tree has holes.
  const int fan_out = absent.empty() && !channel.has_hub() ? 2 : size;
  for (int child = (rank * fan_out) + 1; child <= (rank + 1) * fan_out && child < size; ++child) {
    if (gathered[child]) {
      channel.send(child, encode(gathered));
    }
  }
  flush(channel, patience);  // a child that gets nothing says so itself
  if (!absent.empty()) {
    const auto first = std::ranges::find_if(gathered, [](const auto& part) { return !part; });
    throw lost(static_cast<int>(first - gathered.begin()), abridged(absent));
  }

  std::vector<Bytes> parts;
  for (std::optional<Bytes>& part : gathered) {
    parts.push_back(std::move(part).value_or(Bytes()));
  }
  return parts;
}

bool flush(Channel& channel, Seconds patience) {
  const Clock::time_point deadline = deadline_in(patience);
  const Backoff backoff;
  while (!channel.flushed()) {
    if (Clock::now() >= deadline) {
      return false;
    }
    backoff.pause();
  }
  return true;
}

}  // namespace weightcast::control
