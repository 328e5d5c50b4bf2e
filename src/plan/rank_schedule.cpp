#include "plan/rank_schedule.hpp"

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
struct RouteStep {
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
struct RoutePosition {
  std::optional<std::size_t> position;  ///< among the receivers
  const Route::Reader* reader = nullptr;
};

RouteStep step_of_reader(const Bucket& bucket, const Route& route, const Route::Reader& reader) {
  const bool chain_goes_on = route.kind == Route::Kind::relay &&
                             (!reader.position || *reader.position + 1 < route.receivers.size());
  return {.bucket = &bucket,
          .round = bucket.round + route.lag(reader.position),
          .keeps = true,
          .lender = reader.position ? route.receivers[*reader.position] : bucket.source,
          .leaves = chain_goes_on || &reader != &route.readers.back()};
}

/// For the source, `position` is empty, unless it is also a receiver.
RouteStep step_of_holder(const Bucket& bucket, const Route& route, int rank,
                         std::optional<std::size_t> position) {
  RouteStep step{.bucket = &bucket,
                 .round = bucket.round + route.lag(position),
                 .keeps = position.has_value(),
                 .in_collective = route.kind == Route::Kind::broadcast};
  if (route.kind == Route::Kind::relay) {
    const std::size_t next = position ? *position + 1 : 0;
    if (position) {
      step.from = *position == 0 ? bucket.source : route.receivers[*position - 1];
    }
    if (next < route.receivers.size()) {
      step.to = route.receivers[next];
    }
  }
  for (const Route::Reader& reader : route.readers) {
    if (reader.position == position) {
      step.readers.push_back(reader.rank);
    }
  }
  step.leaves = step.to || !step.readers.empty() || (step.in_collective && bucket.source == rank);
  return step;
}

std::vector<RouteStep> find_steps(const Plan& plan, int rank, bool uses_transport) {
  std::vector<RoutePosition> places(plan.routes.size());
  for (std::size_t index = 0; const Route& route : plan.routes) {
    RoutePosition& place = places[index++];
    if (const auto it = std::ranges::find(route.receivers, rank); it != route.receivers.end()) {
      place.position = it - route.receivers.begin();
    }
    if (const auto it = std::ranges::find(route.readers, rank, &Route::Reader::rank);
        it != route.readers.end()) {
      place.reader = &*it;
    }
  }
  std::vector<RouteStep> steps;
  for (const Bucket& bucket : plan.buckets) {
    const Route& route = plan.routes[bucket.route];
    const RoutePosition& place = places[bucket.route];
    if (place.reader != nullptr) {
      steps.push_back(step_of_reader(bucket, route, *place.reader));
    } else if (place.position || bucket.source == rank ||
               (route.kind == Route::Kind::broadcast && uses_transport)) {
      steps.push_back(step_of_holder(bucket, route, rank, place.position));
    }
  }
  std::ranges::stable_sort(steps, {}, &RouteStep::round);
  return steps;
}

/// Sender and receiver must list a round's transfers in the same order, so both use the plan's.
void list_rounds(const std::vector<RouteStep>& steps, RankSchedule& schedule) {
  std::map<Index, RankSchedule::Round> rounds;
  for (Index op = 0; op < steps.size(); ++op) {
    const RouteStep& step = steps[op];
    std::vector<Hop>& hops = rounds[step.round].hops;
    if (step.in_collective) {
      hops.push_back({Hop::Kind::broadcast, step.bucket->source, op});
    }
    if (step.from) {
      hops.push_back({Hop::Kind::receive, *step.from, op});
    }
    if (step.to) {
      rounds[step.round + (step.from ? 1 : 0)].hops.push_back({Hop::Kind::send, *step.to, op});
    }
  }

  Index begun = 0;
  for (auto& [number, round] : rounds) {
    const auto index = static_cast<Index>(schedule.rounds.size());
    for (; begun < steps.size() && steps[begun].round == number; ++begun) {
      schedule.ops[begun].first_round = schedule.ops[begun].last_round = index;
    }
    round.ops_begun = begun;
    std::ranges::sort(round.hops, {}, [&](const Hop& hop) { return steps[hop.op].bucket; });
    for (const Hop& hop : round.hops) {
      schedule.ops[hop.op].last_round = index;
    }
    schedule.rounds.push_back(std::move(round));
  }
}

/// Gives each op the slot that has been free the longest. The slot's previous op ended in an
/// earlier round, so waiting for a slot cannot deadlock.
void assign_slots(int ring_slots, RankSchedule& schedule) {
  std::vector<BucketOp>& ops = schedule.ops;
  std::multimap<Index, Index> holders;  // maps a last round to its op
  for (Index index = 0; index < ops.size(); ++index) {
    BucketOp& op = ops[index];
    if (op.lender) {
      continue;
    }
    if (std::cmp_less(schedule.slots, ring_slots)) {
      op.slot = schedule.slots++;
    } else {
      const Index previous = holders.extract(holders.begin()).mapped();
      op.follows = previous;
      op.slot = ops[previous].slot;
    }
    holders.emplace(op.last_round, index);
    schedule.slot_bytes = std::max(schedule.slot_bytes, op.bytes);
  }
}

/// Notes the last bucket of each written parameter, or that it has none.
void list_closings(const std::vector<std::optional<Index>>& last_op, RankSchedule& schedule) {
  for (Index parameter = 0; parameter < last_op.size(); ++parameter) {
    if (const std::optional<Index> last = last_op[parameter]) {
      schedule.ops[*last].closes.push_back(parameter);
    } else if (schedule.writes[parameter] != Write::none) {
      schedule.bucketless.push_back(parameter);
    }
  }
}

void add_pack(const Roster& roster, const Plan& plan, const Chunk& chunk, Index group, BucketOp& op,
              RankSchedule& schedule) {
  const Piece& piece = plan.pieces[chunk.piece];
  const auto offers = plan.offers(piece);
  op.packs.push_back(
      copy_of(roster, plan, chunk, *std::ranges::find(offers, group, &ShardRef::group)));
  if (const std::optional<DenseCause> cause = dense_cause_of(roster, plan, piece)) {
    schedule.dense_bytes[*cause] += chunk.count * size_of(dtype_of(roster, piece));
  }
}

/// Fills in the copy tables, and each parameter's first and last bucket.
void list_copies(const Roster& roster, const Plan& plan, const std::vector<RouteStep>& steps,
                 int rank, RankSchedule& schedule) {
  const std::optional<Index> trainer = roster.group_of(Side::trainer, rank);
  const std::optional<Index> rollout = roster.group_of(Side::rollout, rank);
  const Index first_parameter = rollout ? roster.groups()[*rollout].first_parameter : 0;
  for (Index index = 0; index < roster.parameters().size(); ++index) {
    if (roster.parameters()[index].group == rollout) {
      schedule.writes.push_back(plan.writes[index]);
    }
  }
  if (rollout) {
    schedule.quantisers = plan.quantisers[*rollout];
  }

  std::vector<std::optional<Index>> last_op(schedule.writes.size());
  for (Index index = 0; index < steps.size(); ++index) {
    const RouteStep& step = steps[index];
    const BucketContents& contents = plan.contents[step.bucket->contents];
    BucketOp& op = schedule.ops[index];
    op.bucket = static_cast<Index>(step.bucket - plan.buckets.data());
    op.route = step.bucket->route;
    op.source = step.bucket->source;
    op.bytes = contents.bytes;
    op.payload = contents.payload;
    op.patchable = contents.patchable;
    op.lender = step.lender;
    op.readers = step.readers;
    op.arrives = step.bucket->source != rank;
    op.leaves = step.leaves;
    op.wave = plan.pieces[plan.chunks[contents.first_chunk].piece].wave;
    for (Index at = contents.first_chunk; at < contents.end_chunk; ++at) {
      const Chunk& chunk = plan.chunks[at];
      const Piece& piece = plan.pieces[chunk.piece];
      if (step.bucket->source == rank) {
        add_pack(roster, plan, chunk, trainer.value(), op, schedule);
      }
      for (const ShardRef& want : plan.wants(piece)) {
        if (step.keeps && want.group == rollout) {
          op.unpacks.push_back(copy_of(roster, plan, chunk, want));
          const Index parameter = want.parameter - first_parameter;
          if (!std::exchange(last_op[parameter], index)) {
            op.opens.push_back(parameter);
          }
        }
      }
    }
  }
  list_closings(last_op, schedule);
}

std::shared_ptr<const QuantisedBox> quantised_box(const Roster& roster, const Plan& plan,
                                                  const Piece& piece, const ShardRef& ref) {
  if (!piece.quantised) {
    return nullptr;
  }
  const Roster::Feed& feed = roster.feeds()[piece.quantised->feed];
  QuantisedBox result{
      feed.recipe, {piece.quantised->output, plan.boxes[piece.quantised->box]}, ref.crop};
  for (const Roster::Feed& partner : roster.partners(feed)) {
    const Roster::Tensor& tensor = roster.tensors()[partner.tensor];
    const Box box = matrices_at(plan.boxes[piece.box], tensor.spec.shape);
    const auto own = std::ranges::find_if(tensor.offers, [&](const ShardRef& offer) {
      return offer.group == ref.group && intersection(box, roster.box(offer.box));
    });
    if (&partner != &feed && own != tensor.offers.end()) {
      result.partners.emplace_back(own->entry, relative_to(roster.box(own->box), box));
    }
  }
  return std::make_shared<const QuantisedBox>(std::move(result));
}

}  // namespace

Copy copy_of(const Roster& roster, const Plan& plan, const Chunk& chunk, const ShardRef& ref) {
  const Piece& piece = plan.pieces[chunk.piece];
  const Box box = relative_to(roster.box(ref.box), plan.boxes[piece.box]);
  return {ref.entry,      box,          chunk.first,
          chunk.count,    chunk.offset, quantised_box(roster, plan, piece, ref),
          piece.unrounded};
}

std::uint64_t key_of(const BucketOp& op, const Copy& copy) {
  // Keys are mixed, because in an arithmetic progression two swaps of chunks could cancel out.
  return mix(((std::uint64_t{op.bucket} + 1) * kMaxBucketBytes) + copy.offset) | 1U;
}

RankSchedule make_schedule(const Roster& roster, const Plan& plan, int rank, int ring_slots) {
  const std::vector<RouteStep> steps =
      find_steps(plan, rank, roster.sharing().uses_transport(rank));
  RankSchedule schedule;
  schedule.buckets = std::ssize(plan.buckets);
  schedule.stream_ends = plan.stream_ends;
  schedule.links = std::move(find_links(roster, plan).at(rank));
  schedule.ops.resize(steps.size());
  list_copies(roster, plan, steps, rank, schedule);
  list_rounds(steps, schedule);
  assign_slots(ring_slots, schedule);
  schedule.probes =
      std::make_shared<const std::vector<Probe>>(find_probes(roster, plan, schedule, rank));
  schedule.plan_digest = digest_of(roster, plan);
  return schedule;
}

}  // namespace weightcast::plan
