#include "commit/simulation/rank.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit::simulation {
namespace {

Reply empty_reply_to(const Order& order) {
  switch (order.phase()) {
    case Phase::prepare:
    case Phase::prepare_workers:
      return Prepared();
    case Phase::read:
      return Comparisons();
    case Phase::transfer:
      return Transferred();
    case Phase::resume:
      return RankStats();
    default:
      return Done();
  }
}

}  // namespace

void Rank::step() {
  if (!is_running()) {
    return;
  }
  // After a freeze, either thread may be the first to run.
  if (is_coordinator() && call_ && env_.dice.one_in(2)) {
    servers_.watch();
  }
  if (!env_.shape.is_polled || !is_trainer() || is_coordinator() || call_ || is_joining()) {
    exchange_messages();
  }
  if (!env_.dice.one_in(8)) {
    is_joining() ? go_on_joining() : follow_instructions();
  }
  if (is_running()) {
    send_messages();
    generate();
    referee_.inspect(*this);
  }
}

void Rank::crash(bool is_reported) {
  if (frozen_until_ == kNever) {
    return;
  }
  if (join_error) {
    frozen_until_ = kNever;  // it has flushed its channel
  } else {
    freeze(kNever);
  }
  has_exited_ = true;
  abort_connection();
  engine.reset();
  for (int other = 0; is_reported && other < (is_coordinator() ? env_.ranks : 1); ++other) {
    env_.network.send(id(), other, {});
  }
}

void Rank::freeze(Time until) {
  frozen_until_ = std::max(frozen_until_, until);
  env_.network.interrupt(id(), frozen_until_);
}

void Rank::fail() {
  work_.value().answer.fault = {Fault::Kind::hook, id(), text("a hook threw on rank ", id())};
}

void Rank::abort() {
  Fault fault{Fault::Kind::hook, id(), text("on_wait threw on rank ", id())};
  if (is_joining()) {
    protocol.send_to_root(membership::JoinAbort{fault});
    fail_to_join(std::move(fault));
  } else {
    participant.abort(std::move(fault), env_.now);
  }
}

void Rank::break_down() {
  is_channel_broken_ = true;
  protocol.break_down(
      {Fault::Kind::transport, id(), text("the channel of rank ", id(), " failed")});
}

void Rank::release() {
  if (!is_in_attempt()) {
    abort_connection();
  }
}

void Rank::report(const std::vector<ServerFailure>& failures) {
  participant.coordinator()->hear_server_failures(failures, env_.now);
  send_messages();
}

bool Rank::is_idle() const {
  return !is_joining() && !is_in_attempt() && (!is_trainer() || calls_made_ == env_.script.size());
}

bool Rank::is_at_rest() const {
  return frozen_until_ == kNever || (is_running() && is_idle() && !leaves_on_purpose_.has_value());
}

bool Rank::is_in_attempt() const {
  return participant.is_engaged() || participant.has_instruction() || work_;
}

/// Deadlines are checked after the waiting messages, as in the progress thread.
void Rank::exchange_messages() {
  while (std::optional<Packet> packet =
             is_channel_broken_ ? std::nullopt : env_.network.receive(id())) {
    using enum control::Envelope::Kind;
    const auto kind = packet->bytes.empty() ? peer_down : message;
    hear({packet->from, std::move(packet->bytes), kind});
    send_messages();
  }
  participant.tick(env_.now);
  send_messages();
  if (participant.is_cut_short() && work_ && work_->is_posted) {
    abort_connection();  // the caller may be stuck behind it
  }
  if (participant.eviction() && engine && !is_in_attempt()) {
    engine->close(Writes().set());
  }
}

void Rank::hear(const control::Envelope& envelope) {
  referee_.see_heard(id(), envelope);
  protocol.hear(envelope, env_.now);
}

/// It delivers the rank's commit messages to itself, so that the referee sees those too.
void Rank::send_messages() {
  for (bool has_more = true; has_more;) {
    std::vector<Outgoing> outbox = participant.take_outbox();
    for (const auto& [ranks, message] : protocol.take_outbox(env_.now)) {
      const Bytes bytes = seal(message);
      std::ranges::for_each(ranks, [&](int to) { env_.network.send(id(), to, bytes); });
    }
    has_more = !outbox.empty();
    referee_.see_sent(*this, outbox);
    if (env_.tamper) {
      env_.tamper(id(), outbox);
    }
    for (auto& [ranks, message] : outbox) {
      const Bytes bytes = seal(std::move(message));
      for (const int to : ranks) {
        to == id() ? hear({to, bytes}) : env_.network.send(id(), to, bytes);
      }
    }
  }
}

/// A stale order is carried out too, as far as it goes without waiting.
void Rank::follow_instructions() {
  if (!work_) {
    std::optional<Instruction> next = participant.next_instruction();
    if (!next) {
      pass_time();
      return;
    }
    if (const auto* outcome = std::get_if<Outcome>(&*next)) {
      wind_up(*outcome);
      return;
    }
    take_in_hand(std::get<Order>(std::move(*next)));
  }
  if (!is_running() || env_.now < stuck_until_) {
    return;
  }
  if (env_.now < slow_until_) {
    participant.note_progress();
  } else if (carry_out(*work_)) {
    participant.answer(std::move(work_->answer));
    work_.reset();
  } else if (participant.is_cut_short()) {
    if (work_->is_posted) {
      abort_connection();
    }
    if (is_coordinator()) {
      servers_.report();
    }
    work_.reset();
  }
}

void Rank::take_in_hand(Order order) {
  referee_.see_order(*this, order);
  Answer answer{.stamp = order.stamp, .phase = order.phase(), .reply = empty_reply_to(order)};
  work_ = {orders.emplace_back(std::move(order)), std::move(answer)};
  participant.note_progress();
  if (on_order) {
    on_order(work_->order, work_->answer);
  }
}

void Rank::pass_time() {
  if (participant.is_engaged()) {
    return;
  }
  if (const std::optional<bool> on_purpose = std::exchange(leaves_on_purpose_, {})) {
    env_.note(id(), "leaves");
    protocol.leave(*on_purpose);
    abort_connection();
    if (engine && *on_purpose) {
      engine->close(Writes().set());
    }
  } else if (is_trainer()) {
    if (calls_made_ < env_.script.size() && env_.now >= trains_until_) {
      make_call(env_.script[calls_made_++]);
    }
  } else if (participant.is_orphaned()) {
    has_failed_request_ |= !std::exchange(requests_, {}).empty();
  } else if (is_staged() && is_asked()) {
    requests_.clear();  // there is no update to install
  } else if ((!acts_on_request() || is_asked()) && !std::exchange(is_listening_, true)) {
    participant.listen(acts_on_request() ? requests_.front() : 0, env_.now);
  }
}

void Rank::make_call(const ScriptedCall& call) {
  if (!call.deviation || call.deviation->rank != id()) {
    begin(call.request);
  } else if (call.deviation->kind == Deviation::Kind::gives_up) {
    begin(call.request);
    abort();
  } else if (call.deviation->kind == Deviation::Kind::calls_otherwise) {
    begin({.kind = call.request.kind == CallKind::together ? CallKind::check : CallKind::together});
  } else {
    env_.note(id(), "skips a call");
  }
}

void Rank::begin(const Request& request) {
  call_ = request;
  if (request.kind == CallKind::update && !request.is_catch_up) {
    held_.reset();
  }
  referee_.see_call(*this, request);
  participant.begin(request, env_.now);
  if (is_coordinator()) {
    servers_.begin_attempt();
  }
  if (is_coordinator() && participant.is_engaged()) {
    if (writes_of(request).all()) {
      admit_waiting_engines();
    }
    participant.announce(env_.now);
  }
}

void Rank::wind_up(const Outcome& outcome) {
  if (outcome.strands_transfers) {
    abort_connection();
  }
  if (engine && outcome.fault) {
    const RecoveryAction recovery = recovery_of(outcome, env_.shape.mode, resumed_);
    if (recovery != RecoveryAction::serve_on) {
      engine->close(recovery == RecoveryAction::retire ? Writes().set() : writes_);
    }
    engine->limit.reset();
  }
  referee_.see_outcome(*this, outcome);
  if (!outcome.is_final()) {
    return;
  }
  outcomes.push_back(outcome);
  resumed_ = false;
  writes_.reset();
  if (std::exchange(is_listening_, false) && acts_on_request()) {
    requests_.pop_front();
    has_failed_request_ = outcome.fault.has_value();
  }
  if (is_coordinator()) {
    referee_.see_servers(servers_.all, outcome);
  }
  if (std::exchange(call_, std::nullopt) == Request{.kind = CallKind::setup}) {
    end_set_up(outcome);
  }
}

bool Rank::carry_out(Work& work) {
  const Order& order = work.order;
  const auto drive_servers = [&] {
    participant.note_progress();
    return servers_.carry_out(order, request_);
  };
  switch (order.phase()) {
    case Phase::prepare:
      if (!std::exchange(work.has_begun, true)) {
        prepare(order, work.answer);
      }
      return !is_coordinator() || servers_.all.empty() || work.answer.fault ||
             order.prepare()->is_moot || request_.kind == CallKind::setup ||
             request_.kind == CallKind::together || drive_servers();
    case Phase::prepare_workers:
      if (is_coordinator()) {
        return drive_servers();
      }
      prepare(order, work.answer);
      return true;
    case Phase::exchange:
      work.answer.reply = exchange_addresses();
      return true;
    case Phase::connect:
    case Phase::handshake:
      return set_up_connection(work);
    case Phase::hold:
      if (engine) {
        engine->limit = engine->steps;
        work.answer.reply = Held{engine->steps};
      }
      return true;
    case Phase::pause:
      return (!is_worker() || is_asked()) && pause(std::get<Pause>(order.task));
    case Phase::transfer:
      return transfer(work);
    case Phase::resume:
      resume();  // the hook that may fail comes last
      return true;
    case Phase::read:
    case Phase::compare:
      return true;
    default:
      return !is_coordinator() || drive_servers();
  }
}

void Rank::prepare(const Order& order, Answer& answer) {
  request_ = order.prepare()->request;
  writes_ = writes_of(request_);
  if (call_ && call_ != request_) {
    answer.fault = {Fault::Kind::plan, id(), text("rank ", id(), " makes another call")};
  }
  if (answer.fault) {
    return;
  }
  if (const Bytes& packed = order.prepare()->view;
      !packed.empty() && (view_.members.empty() || view_.epoch != order.stamp.epoch)) {
    view_ = membership::unpack_view(packed);
    abort_connection();
  }
  if (order.prepare()->is_moot || request_.is_among_trainers()) {
    writes_.reset();
    return;
  }
  if (request_.is_catch_up && is_trainer() && held_ != request_.version) {
    answer.fault = {Fault::Kind::weights, id(), text("rank ", id(), " has trained on")};
  }
  require(view_.has(id()) && view_.epoch == order.stamp.epoch, "rank ", id(),
          " was not told of epoch ", order.stamp.epoch);
  auto& reply = std::get<Prepared>(answer.reply);
  reply.has_streams = env_.shape.streams;
  reply.is_disconnected = communicator_ == nullptr;
  reply.has_new_links = (writes_ & ~linked_).any();
  if (engine && !request_.is_among_trainers() && !(engine->valid | writes_).all()) {
    answer.fault = {Fault::Kind::plan, id(), text("rank ", id(), " needs a full update")};
  }
}

Exchanged Rank::exchange_addresses() {
  Exchanged reply{.address = encode(id())};
  if (is_coordinator()) {
    reply.unique_id = encode(env_.communicators.size());
    env_.communicators.emplace_back();
  }
  return reply;
}

bool Rank::pause(const Pause& order) {
  engine.value().limit = order.steps;
  if (!engine->version) {
    engine->steps = order.steps;
  }
  return engine->steps == order.steps;
}

void Rank::resume() {
  resumed_ = true;
  is_provisional_ = false;
  held_ = request_.subset ? std::nullopt : std::optional(request_.version);
  if (!engine) {
    return;
  }
  for (std::size_t parameter = 0; parameter < kParameters; ++parameter) {
    if (is_staged() && writes_[parameter]) {
      engine->weights[parameter] = engine->shadows[parameter];
    }
  }
  engine->valid.set();
  engine->version = request_.version;
  engine->limit.reset();
}

/// A rank that is behind catches up within a tick. A server's steps do not pass the gate.
void Rank::generate() {
  if (!serves() || is_worker() || !view_.has(id()) || (!engine->limit && !env_.dice.one_in(4))) {
    return;
  }
  do {
    referee_.see_step(*this);
    ++engine->steps;
  } while (engine->limit && serves());
}

}  // namespace weightcast::commit::simulation
