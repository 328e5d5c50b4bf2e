#include "commit/simulation/rank.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit::simulation {

Rank::Rank(Scene& scene, Referee& referee, const Team& team, int id, Mate self)
    : mate(std::move(self)),
      participant(scene.rules, team, id),
      scene_(scene),
      referee_(referee),
      team_(team),
      is_newcomer_(!team.has(id)),
      wire_(is_newcomer_ ? nullptr : &scene.wires.front()) {
  if (mate.engine) {
    engine = is_newcomer_ ? Engine() : Engine::loaded();
  }
}

void Rank::step() {
  if (!is_running()) {
    return;
  }
  if (mate.is_trainer ? is_in_attempt() : !participant.orphaned()) {
    listen();
  }
  if (!scene_.dice.one_in(8)) {
    work();
  }
  if (is_running()) {
    send_letters();
    generate();
    referee_.inspect(*this);
  }
}

void Rank::crash(bool with_obituary) {
  if (frozen_until_ == kNever) {
    return;
  }
  freeze(kNever);
  abort_wire();
  engine.reset();
  if (with_obituary) {
    for (const int other :
         is_coordinator() ? referee_.team().ranks() : std::vector{scene_.rules.coordinator}) {
      scene_.network.send(id(), other, {});
    }
  }
}

void Rank::freeze(Time until) {
  frozen_until_ = std::max(frozen_until_, until);
  scene_.network.interrupt(id(), frozen_until_);
}

void Rank::fail() {
  task_.value().answer.fault = {Fault::Kind::hook, id(), text("a hook threw on rank ", id())};
}

void Rank::withdraw() {
  participant.withdraw({Fault::Kind::hook, id(), text("on_wait threw on rank ", id())}, scene_.now);
}

void Rank::break_down() {
  if (!mate.is_trainer || is_in_attempt()) {
    participant.break_down(
        {Fault::Kind::transport, id(), text("the channel of rank ", id(), " failed")}, scene_.now);
  }
}

void Rank::release() {
  if (!is_in_attempt()) {
    abort_wire();
  }
}

bool Rank::is_at_rest() const {
  const bool has_request = mate.is_trainer && requests_made_ < scene_.requests.size();
  return frozen_until_ == kNever ||
         (is_running() && !is_in_attempt() && !has_request && !leaves_on_purpose_.has_value());
}

bool Rank::is_in_attempt() const {
  return participant.engaged() || participant.has_instruction() || task_;
}

/// The clock comes second, as in the courier.
void Rank::listen() {
  while (!participant.has_outcome()) {
    const std::optional<Parcel> parcel = scene_.network.receive(id());
    if (!parcel) {
      participant.tick(scene_.now);
      break;
    }
    if (parcel->bytes.empty()) {
      scene_.note(id(), "hears that rank ", parcel->from, " has died");
      participant.hear_of_death(parcel->from, scene_.now);
    } else {
      try {
        const Message message = unseal(scene_.rules.job, parcel->bytes);
        referee_.see_heard(id(), parcel->from, message);
        participant.hear(parcel->from, message, scene_.now);
      } catch (const Failure&) {
        ++refused;
      }
    }
    send_letters();
  }
  if (participant.is_cut_short() && task_ && task_->is_posted) {
    abort_wire();  // the caller may be stuck behind it
  }
}

void Rank::send_letters() {
  std::vector<Letter> letters = participant.take_outbox();
  for (const Letter& letter : letters) {
    referee_.see_sent(*this, letter);
  }
  if (scene_.tamper) {
    scene_.tamper(id(), letters);
  }
  for (const Letter& letter : letters) {
    scene_.network.send(id(), letter.to, seal(scene_.rules.job, letter.message));
  }
}

/// A stale order is carried out too, as far as it goes without waiting.
void Rank::work() {
  if (!task_) {
    std::optional<Instruction> next = participant.next_instruction();
    if (!next) {
      pass_time();
      return;
    }
    if (const auto* outcome = std::get_if<Outcome>(&*next)) {
      conclude(*outcome);
      return;
    }
    const Order& order = orders.emplace_back(std::get<Order>(std::move(*next)));
    referee_.see_order(*this, order);
    task_ = {.order = order, .answer = {.stamp = order.stamp, .phase = order.phase}};
    participant.note_progress();
    if (on_order) {
      on_order(order, task_->answer);
    }
  }
  if (!is_running() || scene_.now < stuck_until_) {
    return;
  }
  if (scene_.now < toils_until_) {
    participant.note_progress();
  } else if (carry_out(*task_)) {
    participant.answer(std::move(task_->answer));
    task_.reset();
  } else if (participant.is_cut_short()) {
    if (task_->is_posted) {
      abort_wire();
    }
    task_.reset();
  }
}

void Rank::pass_time() {
  if (participant.engaged()) {
    return;
  }
  if (const std::optional<bool> on_purpose = std::exchange(leaves_on_purpose_, {})) {
    scene_.note(id(), "says farewell");
    participant.say_farewell(*on_purpose);
    abort_wire();
    if (engine && *on_purpose) {
      engine->shut(Writes().set());
    }
  } else if (mate.is_trainer && requests_made_ < scene_.requests.size() &&
             scene_.now >= trains_until_) {
    begin(scene_.requests[requests_made_++]);
  }
}

void Rank::begin(const Request& request) {
  if (is_coordinator() && !participant.orphaned() && writes_of(request).all()) {
    for (const std::map<int, Mate>& newcomer : std::exchange(scene_.knocking, {})) {
      scene_.note(id(), "admits engine ", newcomer.begin()->first);
      participant.coordinator()->membership().admit(newcomer, encode(newcomer.begin()->first));
    }
  }
  referee_.see_begin(*this, requests_made_);
  participant.begin(request, scene_.now);
}

void Rank::conclude(const Outcome& outcome) {
  if (outcome.strands_transfers) {
    abort_wire();
  }
  if (engine && outcome.fault) {
    const RecoveryAction recovery = recovery_of(outcome, scene_.rules.mode, resumed_);
    if (recovery != RecoveryAction::serve_on) {
      engine->shut(recovery == RecoveryAction::retire ? Writes().set() : writes_);
    }
    engine->limit.reset();
  }
  resumed_ = false;
  referee_.see_outcome(*this, outcome);
  if (!outcome.starts_over) {
    outcomes.push_back(outcome);
  }
}

bool Rank::carry_out(Task& task) {
  const Order& order = task.order;
  switch (order.phase) {
    case Phase::prepare:
      prepare(order, task.answer);
      break;
    case Phase::invite:
      make_unique_id(task.answer);
      break;
    case Phase::connect:
    case Phase::handshake:
      return set_up_wire(task);
    case Phase::hold:
      if (engine) {
        engine->limit = task.answer.steps = engine->steps;
      }
      break;
    case Phase::pause:
      return pause(order);
    case Phase::transfer:
      return transfer(task);
    case Phase::resume:
      resume();  // the hook that may fail comes last
      break;
    case Phase::read:
    case Phase::compare:
      break;
  }
  return true;
}

void Rank::prepare(const Order& order, Answer& answer) {
  request_ = order.request;
  writes_ = writes_of(request_);
  if (answer.fault) {
    return;
  }
  if (order.charter) {
    adopt(*order.charter);
  }
  require(team_.epoch == order.stamp.epoch, "rank ", id(), " was not told of epoch ",
          order.stamp.epoch);
  answer.has_streams = scene_.streams && request_.kind == Request::Kind::update;
  answer.disconnected = wire_ == nullptr;
  answer.has_new_links = (writes_ & ~linked_).any();
  if (engine && request_.kind != Request::Kind::errand && !(engine->valid | writes_).all()) {
    answer.fault = {Fault::Kind::plan, id(), text("rank ", id(), " needs a full update")};
  }
}

void Rank::adopt(const Charter& charter) {
  require(charter.first_record <= records_.size(), "rank ", id(), " has missed a record");
  records_.resize(charter.first_record);
  records_.insert(records_.end(), charter.records.begin(), charter.records.end());
  for (const auto& [rank, other] : charter.team.mates) {
    const int first = other.engine.value_or(rank);
    require(referee_.is_founder(rank) || std::ranges::count(records_, encode(first)) == 1, "rank ",
            id(), " needs one record of rank ", rank);
  }
  team_ = charter.team;
  abort_wire();
}

void Rank::make_unique_id(Answer& answer) {
  answer.payload = encode(id());
  if (is_coordinator()) {
    answer.unique_id = encode(scene_.wires.size());
    scene_.wires.emplace_back();
  }
}

bool Rank::pause(const Order& order) {
  if (!engine) {
    return true;
  }
  engine->limit = order.steps;
  if (!engine->version) {
    engine->steps = order.steps;
  }
  return engine->steps == order.steps;
}

void Rank::resume() {
  resumed_ = true;
  is_newcomer_ = false;
  if (!engine) {
    return;
  }
  for (std::size_t parameter = 0; parameter < kParameters; ++parameter) {
    if (is_staged() && writes_[parameter]) {
      engine->weights[parameter] = engine->twins[parameter];
    }
  }
  engine->valid.set();
  engine->version = request_.version;
  engine->limit.reset();
}

/// A rank that is behind catches up within a tick.
void Rank::generate() {
  if (!serves() || (!engine->limit && !scene_.dice.one_in(4))) {
    return;
  }
  do {
    referee_.see_step(*this);
    ++engine->steps;
  } while (engine->limit && serves());
}

}  // namespace weightcast::commit::simulation
