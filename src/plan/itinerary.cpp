#include "plan/itinerary.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "base/limits.hpp"
#include "base/mix.hpp"
#include "plan/boxes.hpp"
#include "plan/probes.hpp"

namespace weightcast::plan {
namespace {

/// How a bucket passes through this rank.
struct Passage {
  const Bucket* bucket = nullptr;
  Index round = 0;  ///< of the plan, in which it is packed, received or borrowed
  bool keeps = false;
  bool in_collective = false;
  std::optional<int> from = std::nullopt;
  std::optional<int> to = std::nullopt;
  std::optional<int> lender = std::nullopt;
  std::vector<int> readers = {};
  bool leaves = false;
};

/// Where this rank is on a route, unless it is a bucket's source.
struct Place {
  std::optional<std::size_t> position;  ///< among the receivers
  const Route::Reader* reader = nullptr;
};

Passage passage_of_reader(const Bucket& bucket, const Route& route, const Route::Reader& reader) {
  const bool chain_goes_on = route.kind == Route::Kind::relay &&
                             (!reader.position || *reader.position + 1 < route.receivers.size());
  return {.bucket = &bucket,
          .round = bucket.round + route.lag(reader.position),
          .keeps = true,
          .lender = reader.position ? route.receivers[*reader.position] : bucket.source,
          .leaves = chain_goes_on || &reader != &route.readers.back()};
}

/// For the source, `position` is empty, unless it is also a receiver.
Passage passage_of_holder(const Bucket& bucket, const Route& route, int rank,
                          std::optional<std::size_t> position) {
  Passage passage{.bucket = &bucket,
                  .round = bucket.round + route.lag(position),
                  .keeps = position.has_value(),
                  .in_collective = route.kind == Route::Kind::broadcast};
  if (route.kind == Route::Kind::relay) {
    const std::size_t next = position ? *position + 1 : 0;
    if (position) {
      passage.from = *position == 0 ? bucket.source : route.receivers[*position - 1];
    }
    if (next < route.receivers.size()) {
      passage.to = route.receivers[next];
    }
  }
  for (const Route::Reader& reader : route.readers) {
    if (reader.position == position) {
      passage.readers.push_back(reader.rank);
    }
  }
  passage.leaves =
      passage.to || !passage.readers.empty() || (passage.in_collective && bucket.source == rank);
  return passage;
}

std::vector<Passage> find_passages(const Plan& plan, int rank, bool on_wire) {
  std::vector<Place> places(plan.routes.size());
  for (std::size_t index = 0; const Route& route : plan.routes) {
    Place& place = places[index++];
    if (const auto it = std::ranges::find(route.receivers, rank); it != route.receivers.end()) {
      place.position = it - route.receivers.begin();
    }
    if (const auto it = std::ranges::find(route.readers, rank, &Route::Reader::rank);
        it != route.readers.end()) {
      place.reader = &*it;
    }
  }
  std::vector<Passage> passages;
  for (const Bucket& bucket : plan.buckets) {
    const Route& route = plan.routes[bucket.route];
    const Place& place = places[bucket.route];
    if (place.reader != nullptr) {
      passages.push_back(passage_of_reader(bucket, route, *place.reader));
    } else if (place.position || bucket.source == rank ||
               (route.kind == Route::Kind::broadcast && on_wire)) {
      passages.push_back(passage_of_holder(bucket, route, rank, place.position));
    }
  }
  std::ranges::stable_sort(passages, {}, &Passage::round);
  return passages;
}

/// Both ends must list a round's transfers alike, so the plan's order of buckets decides.
void list_rounds(const std::vector<Passage>& passages, Itinerary& itinerary) {
  std::map<Index, Itinerary::Round> rounds;
  for (Index visit = 0; visit < passages.size(); ++visit) {
    const Passage& passage = passages[visit];
    std::vector<Hop>& hops = rounds[passage.round].hops;
    if (passage.in_collective) {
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
    if (visit.lender) {
      continue;
    }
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
      itinerary.encoded.push_back(plan.encoded[index]);
    }
  }

  std::vector<std::optional<Index>> last_visit(itinerary.writes.size());
  for (Index index = 0; index < passages.size(); ++index) {
    const Passage& passage = passages[index];
    const Load& load = plan.loads[passage.bucket->load];
    Visit& visit = itinerary.visits[index];
    visit.bucket = static_cast<Index>(passage.bucket - plan.buckets.data());
    visit.route = passage.bucket->route;
    visit.source = passage.bucket->source;
    visit.bytes = load.bytes;
    visit.payload = load.payload;
    visit.patchable = load.patchable;
    visit.lender = passage.lender;
    visit.readers = passage.readers;
    visit.arrives = passage.bucket->source != rank;
    visit.leaves = passage.leaves;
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
  const Piece& piece = plan.pieces[chunk.piece];
  const Box box = relative_to(roster.box(claim.box), plan.boxes[piece.box]);
  return {claim.entry, box, chunk.first, chunk.count, chunk.offset, piece.coding, piece.unrounded};
}

std::uint64_t key_of(const Visit& visit, const Copy& copy) {
  // Keys in arithmetic progression would let two exchanges cancel.
  return mix(((std::uint64_t{visit.bucket} + 1) * kMaxBucketBytes) + copy.offset) | 1U;
}

Itinerary make_itinerary(const Roster& roster, const Plan& plan, int rank, int ring_slots) {
  const std::vector<Passage> passages = find_passages(plan, rank, roster.sharing().on_wire(rank));
  Itinerary itinerary;
  itinerary.buckets = std::ssize(plan.buckets);
  itinerary.stream_ends = plan.stream_ends;
  itinerary.links = std::move(find_links(roster, plan).at(rank));
  itinerary.visits.resize(passages.size());
  list_copies(roster, plan, passages, rank, itinerary);
  list_rounds(passages, itinerary);
  assign_slots(ring_slots, itinerary);
  itinerary.probes =
      std::make_shared<const std::vector<Probe>>(find_probes(roster, plan, itinerary, rank));
  itinerary.plan_digest = digest_of(roster, plan);
  return itinerary;
}

}  // namespace weightcast::plan
