#include "plan/itinerary.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace weightcast::plan {
namespace {

/// How a bucket passes through this rank.
struct Passage {
  const Bucket* bucket;
  Index round;  ///< of the plan, in which it is packed or received
  bool keeps;
  std::optional<int> from = std::nullopt;
  std::optional<int> to = std::nullopt;
};

std::optional<Passage> passage_of(const Bucket& bucket, const Route& route, int rank,
                                  std::size_t position) {
  const bool keeps = position < route.receivers.size();
  Passage passage{&bucket, bucket.round + (keeps ? route.lag(position) : 0), keeps};
  if (route.kind == Route::Kind::broadcast) {
    return passage;
  }
  if (!keeps && bucket.source != rank) {
    return std::nullopt;
  }
  if (route.kind == Route::Kind::relay) {
    const std::size_t next = keeps ? position + 1 : 0;
    if (keeps) {
      passage.from = position == 0 ? bucket.source : route.receivers[position - 1];
    }
    if (next < route.receivers.size()) {
      passage.to = route.receivers[next];
    }
  }
  return passage;
}

std::vector<Passage> find_passages(const Plan& plan, int rank) {
  std::vector<std::size_t> positions;
  positions.reserve(plan.routes.size());
  for (const Route& route : plan.routes) {
    positions.push_back(std::ranges::find(route.receivers, rank) - route.receivers.begin());
  }
  std::vector<Passage> passages;
  for (const Bucket& bucket : plan.buckets) {
    if (auto passage =
            passage_of(bucket, plan.routes[bucket.route], rank, positions[bucket.route])) {
      passages.push_back(*passage);
    }
  }
  std::ranges::stable_sort(passages, {}, &Passage::round);
  return passages;
}

/// Both ends must list a round's transfers alike, so the plan's order of buckets decides.
void list_rounds(const Plan& plan, const std::vector<Passage>& passages, Itinerary& itinerary) {
  std::map<Index, Itinerary::Round> rounds;
  for (Index visit = 0; visit < passages.size(); ++visit) {
    const Passage& passage = passages[visit];
    std::vector<Hop>& hops = rounds[passage.round].hops;
    if (plan.routes[passage.bucket->route].kind == Route::Kind::broadcast) {
      hops.push_back({Hop::Kind::broadcast, passage.bucket->source, visit});
    }
    if (passage.from) {
      hops.push_back({Hop::Kind::receive, *passage.from, visit});
    }
    if (passage.to) {
      rounds[passage.round + (passage.from ? 1 : 0)].hops.push_back(
          {Hop::Kind::send, *passage.to, visit});
    }
  }

  Index begun = 0;
  for (auto& [number, round] : rounds) {
    const auto index = static_cast<Index>(itinerary.rounds.size());
    for (; begun < passages.size() && passages[begun].round == number; ++begun) {
      itinerary.visits[begun].first_round = itinerary.visits[begun].last_round = index;
    }
    round.visits_begun = begun;
    std::ranges::sort(round.hops, {}, [&](const Hop& hop) { return passages[hop.visit].bucket; });
    for (const Hop& hop : round.hops) {
      itinerary.visits[hop.visit].last_round = index;
    }
    itinerary.rounds.push_back(std::move(round));
  }
}

/// Gives each visit the slot that has been free the longest. Its last user left in an earlier
/// round, so waiting for a slot never waits for anything but earlier rounds.
void assign_slots(int ring_slots, Itinerary& itinerary) {
  std::vector<Visit>& visits = itinerary.visits;
  std::multimap<Index, Index> holders;  // from a last round to its visit
  for (Index index = 0; index < visits.size(); ++index) {
    Visit& visit = visits[index];
    if (std::cmp_less(itinerary.slots, ring_slots)) {
      visit.slot = itinerary.slots++;
    } else {
      const Index previous = holders.extract(holders.begin()).mapped();
      visit.follows = previous;
      visit.slot = visits[previous].slot;
    }
    holders.emplace(visit.last_round, index);
    itinerary.slot_bytes = std::max(itinerary.slot_bytes, visit.bytes);
  }
}

/// Notes the last bucket of each written parameter, or that it has none.
void list_closings(const std::vector<std::optional<Index>>& last_visit, Itinerary& itinerary) {
  for (Index parameter = 0; parameter < last_visit.size(); ++parameter) {
    if (const std::optional<Index> last = last_visit[parameter]) {
      itinerary.visits[*last].closes.push_back(parameter);
    } else if (itinerary.writes[parameter] != Write::none) {
      itinerary.unfed.push_back(parameter);
    }
  }
}

/// Fills in the copy tables, and each parameter's first and last bucket.
void list_copies(const Roster& roster, const Plan& plan, const std::vector<Passage>& passages,
                 int rank, Itinerary& itinerary) {
  const std::optional<Index> trainer = roster.group_of(Side::trainer, rank);
  const std::optional<Index> rollout = roster.group_of(Side::rollout, rank);
  const Index first_parameter = rollout ? roster.groups()[*rollout].first_parameter : 0;
  for (Index index = 0; index < roster.parameters().size(); ++index) {
    if (roster.parameters()[index].group == rollout) {
      itinerary.writes.push_back(plan.writes[index]);
    }
  }

  std::vector<std::optional<Index>> last_visit(itinerary.writes.size());
  for (Index index = 0; index < passages.size(); ++index) {
    const Passage& passage = passages[index];
    const Load& load = plan.loads[passage.bucket->load];
    Visit& visit = itinerary.visits[index];
    visit.bytes = load.bytes;
    visit.payload = load.payload;
    visit.wave = plan.pieces[plan.chunks[load.first_chunk].piece].wave;
    for (Index at = load.first_chunk; at < load.end_chunk; ++at) {
      const Chunk& chunk = plan.chunks[at];
      const Piece& piece = plan.pieces[chunk.piece];
      if (passage.bucket->source == rank) {
        const auto offers = plan.offers(piece);
        const Claim& own = *std::ranges::find(offers, trainer, &Claim::group);
        visit.packs.push_back(copy_of(roster, plan, chunk, own));
      }
      for (const Claim& want : plan.wants(piece)) {
        if (passage.keeps && want.group == rollout) {
          visit.unpacks.push_back(copy_of(roster, plan, chunk, want));
          const Index parameter = want.parameter - first_parameter;
          if (!std::exchange(last_visit[parameter], index)) {
            visit.opens.push_back(parameter);
          }
        }
      }
    }
  }
  list_closings(last_visit, itinerary);
}

}  // namespace

Copy copy_of(const Roster& roster, const Plan& plan, const Chunk& chunk, const Claim& claim) {
  Box box = plan.boxes[plan.pieces[chunk.piece].box];
  for (std::size_t dim = 0; dim < box.offset.size(); ++dim) {
    box.offset[dim] -= roster.box(claim.box).offset[dim];
  }
  return {claim.entry, box, chunk.first, chunk.count, chunk.offset};
}

Itinerary make_itinerary(const Roster& roster, const Plan& plan, int rank, int ring_slots) {
  const std::vector<Passage> passages = find_passages(plan, rank);
  Itinerary itinerary;
  itinerary.buckets = std::ssize(plan.buckets);
  itinerary.stream_ends = plan.stream_ends;
  itinerary.visits.resize(passages.size());
  list_copies(roster, plan, passages, rank, itinerary);
  list_rounds(plan, passages, itinerary);
  assign_slots(ring_slots, itinerary);
  return itinerary;
}

}  // namespace weightcast::plan
