// A simulated rank's constructor, and rank 0's admission of late engines, as in
// src/runtime.
#include <numeric>

#include "commit/simulation/rank.hpp"
#include "membership/manifests.hpp"

namespace weightcast::commit::simulation {
namespace {

constexpr int kColocatedNumber = 99;
constexpr Time::duration kJoinTimeout = 2 * kTimeout;

/// Every rank offers or wants one scalar, since only the admission of an engine plans.
std::optional<Bytes> manifest_if(bool has_role) {
  static const Bytes kPacked = membership::pack_manifest({{{{"w", DType::int8, {}}, {}}}, {{"w"}}});
  return has_role ? std::optional(kPacked) : std::nullopt;
}

Rules rules_of(const JobShape& shape) {
  Rules rules{.timeout = kTimeout, .mode = shape.mode, .min_engines = shape.min_engines};
  for (int number = 0; number < shape.servers; ++number) {
    rules.servers[number] = text("server ", number);
  }
  return rules;
}

membership::JoinService::Config config_of(const JobShape& shape, membership::Admission& admission) {
  const int size = std::reduce(shape.engines.begin(), shape.engines.end(), shape.trainers);
  return {.size = size,
          .required = shape.is_elastic ? shape.trainers : size,
          .engines = shape.is_elastic ? static_cast<int>(shape.engines.size()) : 0,
          .settle = [&](View& first) { admission.settle(first); }};
}

}  // namespace

Rank::Rank(Environment& env, Referee& referee, Servers& servers, int id, membership::Seat place)
    : seat(place),
      admission({.min_engines = env.shape.min_engines}, Transport::mpi),
      protocol(rules_of(env.shape), id, config_of(env.shape, admission)),
      env_(env),
      referee_(referee),
      servers_(servers),
      join_deadline_(env.now + kJoinTimeout) {
  protocol.send_to_root(membership::JoinRequest{describe(), manifest_if(is_trainer())});
}

membership::Member Rank::describe() const {
  return {.host = text("host", id()),
          .seat = seat,
          .engine_number = seat.engine.value_or(kColocatedNumber)};
}

void Rank::go_on_joining() {
  const std::optional<membership::Message> reply = protocol.next_join_message();
  if (!reply) {
    if (env_.now >= join_deadline_ && std::exchange(has_asked_who_is_absent_, true)) {
      fail_to_join({Fault::Kind::lost, 0, "rank 0 did not join"});
    } else if (env_.now >= join_deadline_) {
      protocol.send_to_root(membership::JoinAbort{.waited = Seconds(kJoinTimeout).count()});
      join_deadline_ = env_.now + std::chrono::seconds(1);
    }
  } else if (const auto* rejected = std::get_if<membership::Rejected>(&*reply)) {
    fail_to_join(rejected->fault);
  } else if (const auto* accepted = std::get_if<membership::Accepted>(&*reply)) {
    env_.note(id(), "is accepted as ", accepted->is_initial ? "an initial" : "a late", " rank");
    join_deadline_.reset();
    is_provisional_ = !accepted->is_initial;
    if (seat.engine || env_.shape.colocated) {
      engine = accepted->is_initial ? Engine::loaded() : Engine();
    }
    if (accepted->is_initial) {
      begin({.kind = CallKind::setup});
    }
  } else {
    protocol.send_to_root(
        membership::Description{describe(), manifest_if(seat.engine || env_.shape.colocated)});
    join_deadline_ = env_.now + kJoinTimeout;
    has_asked_who_is_absent_ = false;
  }
}

/// An elastic job goes on after the loss of an engine, since another may take its place.
void Rank::end_set_up(const Outcome& outcome) {
  if (!outcome.fault) {
    return;
  }
  const Fault& fault = *outcome.fault;
  const bool is_loss = fault.kind == Fault::Kind::lost || fault.kind == Fault::Kind::stalled;
  if (!env_.shape.is_elastic || !is_loss || view_.members.empty() || view_.trains(fault.rank)) {
    fail_to_join(fault);
  }
}

void Rank::fail_to_join(Fault fault) {
  env_.note(id(), "fails to join: ", fault.message);
  join_error = std::move(fault);
  protocol.leave(/*on_purpose=*/false);
  send_messages();
  crash(/*is_reported=*/true);
}

void Rank::admit_waiting_engines() {
  membership::MemberList& members = participant.coordinator()->members();
  for (const View& late : protocol.join_service()->waiting_engines()) {
    const int first = late.members.begin()->first;
    const int number = late.members.at(first).seat.engine.value();
    const int size = std::ssize(late.members);
    if (number < env_.shape.servers && late.ranks().back() != first + size - 1) {
      continue;  // its workers are of several launches, and no server has those
    }
    require(protocol.join_service()->take(late), "a waiting engine cannot be taken");
    try {
      admission.check(members.view(), late);
      env_.note(id(), "admits the engine of rank ", first);
      members.admit(late);
      if (number < env_.shape.servers) {
        servers_.all.at(number) = {number, first, size, /*is_running=*/false};
      }
    } catch (const PlanError& error) {
      members.evict(late.ranks(), {Fault::Kind::plan, first, error.what()});
    }
  }
}

}  // namespace weightcast::commit::simulation
