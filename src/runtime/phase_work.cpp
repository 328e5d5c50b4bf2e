#include "runtime/phase_work.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "runtime/background.hpp"
#include "runtime/pipeline/readiness.hpp"
#include "runtime/verifier.hpp"

namespace weightcast::runtime {

using commit::CallKind;
using commit::Done;
using commit::RecoveryAction;

PhaseWork::PhaseWork(Job& job, Call* call)
    : job_(job),
      progress_(job.progress()),
      receiver_(job.receiver()),
      call_(call),
      mode_(job.options().mode) {}

commit::Reply PhaseWork::carry_out(const commit::Order& order) {
  stamp_ = order.stamp;
  const Timeline::Scope span(timeline_, doing(order.phase()));
  return std::visit([&](const auto& task) -> commit::Reply { return run(task); }, order.task);
}

void PhaseWork::wind_up(commit::Outcome& outcome) {
  progress_.release_wire();
  if (buffers_lock_ && outcome.strands_transfers) {
    progress_.abort(job_.buffers().wire);
  }
  leases_.reset();
  if (call_ != nullptr) {
    call_->wind_up(outcome);
  }
  if (outcome.fault && receiver_ != nullptr) {
    try {
      settle_engine(recovery_of(outcome, mode_, has_resumed_), outcome.fault->message);
    } catch (const HookError& error) {
      outcome.fault->message += text("\nThen ", error.what());
    }
  }
}

/// Every check that can refuse an update runs here, while the engines still generate.
commit::Prepared PhaseWork::run(const commit::Prepare& order) {
  request_ = order.request;
  if (order.is_traced) {
    timeline_.switch_on();
  }
  if (order.is_moot) {
    call_->check_agreement(request_);
    adopt(order.view);
    schedule_ = nullptr;
    return {};
  }
  if (call_ != nullptr) {
    call_->prepare(request_, progress_);
  }
  adopt(order.view);
  if (is(CallKind::setup)) {
    job_.init_coordinator_state();
    commit::Prepared prepared = plan();
    reserve_ring(job_, *schedule_);
    return prepared;
  }
  if (job_.coordinator_state() != nullptr && !is(CallKind::together)) {
    servers().inspect(request_);
  }
  if (request_.is_among_trainers()) {
    return {};
  }
  if (receiver_ != nullptr) {
    if (!awake_) {
      awake_ = receiver_->sleep.lock_awake();
    }
    receiver_->engine.check_ready();
    if (is_background_thread()) {
      await_stream();  // it may still be loading the weights, which the side stream will read
    }
  }
  const std::shared_ptr<void> stream = choose_stream();
  if (is(CallKind::check)) {
    return {.result =
                encode(digest_rank(job_, verify_plan_.emplace(job_.epoch().roster), progress_))};
  }
  omits_ = omission() != nullptr && !order.sends_untrained;
  return prepare_update();
}

const plan::Omission* PhaseWork::omission() const {
  const std::optional<plan::Omission>& omission = job_.epoch().omission;
  return omission && !request_.subset && !request_.is_catch_up ? &*omission : nullptr;
}

void PhaseWork::adopt(const Bytes& view) {
  if (view.empty() || (job_.has_epoch() && job_.epoch().view.epoch == stamp_.epoch)) {
    return;
  }
  const auto lock =
      buffers_lock_ ? std::unique_lock<CheckedMutex>() : std::unique_lock(job_.buffers().mutex);
  verify_plan_.reset();
  job_.begin_epoch(membership::unpack_view(view));
  progress_.note_progress();
}

commit::Prepared PhaseWork::plan() {
  if (!buffers_lock_) {
    buffers_lock_ = std::unique_lock(job_.buffers().mutex);
  }
  const Wire& wire = job_.buffers().wire;
  schedule_ = &job_.epoch().schedule(subset());
  if (request_.is_catch_up && call_ != nullptr) {
    catch_up_schedule_ = *schedule_;
    catch_up_schedule_->probes = job_.sender()->committed.add_probes(schedule_->probes);
    schedule_ = &*catch_up_schedule_;
  }
  return {.plan = schedule_->plan_digest,
          .has_streams = !schedule_->stream_ends.empty(),
          .is_disconnected = !wire.connection,
          .has_new_links = !std::ranges::includes(wire.links, schedule_->links)};
}

commit::Prepared PhaseWork::prepare_update() {
  if (receiver_ != nullptr && omission() != nullptr) {
    receiver_->target.watch(job_.epoch().schedule(omission()->sent).writes);
  }
  commit::Prepared prepared = plan();
  if (omits_ && !may_omit()) {
    return {.needs_untrained = true};
  }
  if (call_ != nullptr) {
    take_snapshot();
    if (!prepared.has_streams) {
      prepared.comparisons = snapshot_->comparisons(job_.epoch().roster);
    }
  }
  if (job_.sender() != nullptr && !job_.sender()->source.streams()) {
    for (const plan::BucketOp& op : schedule_->ops) {
      job_.sender()->source.find(op.packs);
    }
  }
  writes_ = schedule_->writes;
  if (receiver_ != nullptr) {
    receiver_->target.check(writes_);
    prepared.bases = receiver_->target.bases(writes_);
  }
  reserve_buffers(job_, *schedule_);
  if (job_.options().delta) {
    prepared.delta = offer_deltas();
  }
  if (receiver_ != nullptr) {
    receiver_->target.stage(writes_, for_events(progress_.waiter()), progress_of(progress_));
  }
  return prepared;
}

bool PhaseWork::may_omit() {
  if (call_ != nullptr) {
    if (!job_.epoch().delivered) {
      return false;
    }
    take_snapshot();
    if (snapshot_->digest_of(*omission()) != job_.epoch().delivered) {
      return false;
    }
  }
  return receiver_ == nullptr ||
         (!receiver_->has_lost_untrained &&
          receiver_->target.is_intact(job_.sums(), for_events(progress_.waiter()),
                                      progress_of(progress_)));
}

void PhaseWork::take_snapshot() {
  const Timeline::Scope span(timeline_, "scan");
  snapshot_ = &call_->take_snapshot(*schedule_, progress_);
}

commit::DeltaOffer PhaseWork::offer_deltas() {
  const Timeline::Scope span(timeline_, "compare");
  const device::Await await = for_events(progress_.waiter());
  std::unique_ptr<GpuPatches>& gpu_patches = job_.buffers().gpu_patches;
  if (const std::optional<int> gpu = job_.gpu()) {
    if (!gpu_patches) {
      gpu_patches = std::make_unique<GpuPatches>(*gpu, job_.device(), job_.sums());
    }
    gpu_patches->reserve(*schedule_, await);  // allocate before any gate closes
  }
  std::optional<Deltas::Tools> tools;
  if (job_.sender() != nullptr) {
    const bool is_on_gpu = gpu_patches && job_.options().delta_base_on_gpu;
    tools.emplace(Deltas::Tools{
        job_.sender()->source, job_.rank(), job_.device(), job_.sums(), gpu_patches.get(),
        is_on_gpu ? device::Memory::gpu : device::Memory::host, await, progress_of(progress_)});
  }
  const bool holds_base =
      receiver_ == nullptr ||
      (!receiver_->has_lost_delta_base.exchange(false) && receiver_->target.is_valid());
  commit::DeltaOffer offer =
      job_.epoch().deltas.offer(*schedule_, subset(), tools ? &*tools : nullptr, holds_base);
  if (job_.sender() != nullptr && !job_.sender()->last_sent) {
    offer.no_base = DenseCause::first_update;
  }
  if (offer.base && receiver_ != nullptr) {
    receiver_->target.keep_bases(writes_);
  }
  return offer;
}

commit::Comparisons PhaseWork::run(const commit::Read& /*order*/) {
  call_->read_ahead(*schedule_, progress_);
  return schedule_->stream_ends.size() == 1 ? snapshot_->comparisons(job_.epoch().roster)
                                            : commit::Comparisons();
}

Done PhaseWork::run(const commit::PauseServers& /*order*/) {
  if (mode_ == Mode::staged) {
    call_->free_source();
  }
  if (job_.is_coordinator()) {
    servers().pause();
    if (mode_ == Mode::staged) {
      servers().start_receiving(stamp_.attempt - 1, /*is_check=*/false);
    }
  }
  return {};
}

commit::Reply PhaseWork::run(const commit::PrepareWorkers& order) {
  if (!job_.is_coordinator()) {
    return run(order.prepare);
  }
  if (mode_ == Mode::in_place) {
    servers().start_receiving(stamp_.attempt - 1, is(CallKind::check));
  }
  return Done();
}

commit::Exchanged PhaseWork::run(const commit::Exchange& /*order*/) {
  return {job_.epoch().local_peers.address(),
          job_.is_coordinator() ? job_.epoch().connector->make_unique_id() : Bytes(),
          job_.epoch().connector->make_address()};
}

Done PhaseWork::run(const commit::Connect& order) {
  job_.epoch().local_peers.forget_rings();
  progress_.abort(job_.buffers().wire);
  is(CallKind::setup) ? reserve_ring(job_, *schedule_) : reserve_buffers(job_, *schedule_);
  connect(job_, *schedule_, order, progress_);
  return {};
}

commit::Held PhaseWork::run(const commit::Hold& /*order*/) {
  job_.epoch().local_peers.forget_rings();
  if (mode_ == Mode::in_place) {
    const std::shared_ptr<void> stream = choose_stream();
    leases_ =
        open_leases(job_, *schedule_, stamp_.attempt);  // a failure here can still abort the update
  } else if (call_ != nullptr) {
    call_->free_source();
  }
  held_since_ = held_since_.value_or(Clock::now());
  return {receiver_ != nullptr ? receiver_->engine.hold() : 0};
}

Done PhaseWork::run(const commit::Pause& order) {
  receiver_->engine.pause(order.steps, progress_.waiter());
  if (receiver_->engine_thread) {
    receiver_->engine.check_ready();  // the engine has run since `prepare`
  }
  if (mode_ == Mode::staged) {
    receiver_->engine.drop_caches();  // a failure here can still abort the update
  }
  await_stream();  // it may hold steps that read the weights, or collectives
  return {};
}

Done PhaseWork::run(const commit::Handshake& /*order*/) {
  shake_hands(job_, *schedule_, progress_);
  return {};
}

commit::Transferred PhaseWork::run(const commit::Transfer& order) {
  const std::shared_ptr<void> stream = choose_stream();
  if (!omits_) {
    job_.epoch().delivered.reset();
  }
  if (mode_ == Mode::in_place) {
    close_gate();
  } else {
    leases_ = open_leases(job_, *schedule_, stamp_.attempt);
  }
  transferred_ =
      transfer(job_, *schedule_, writes_, order.lengths, snapshot_, *leases_, progress_, timeline_);
  leases_.reset();  // a rank must unmap its lenders' rings before it votes
  commit::Transferred reply{transferred_.checksums};
  if (call_ != nullptr) {
    call_->confirm(transferred_.packed.value_or(0) - transferred_.quantised, progress_);
    if (schedule_->stream_ends.size() > 1) {
      reply.comparisons = snapshot_->comparisons(job_.epoch().roster);
    } else if (!order.may_start_over) {
      call_->free_source();
    }
  }
  return reply;
}

commit::RankStats PhaseWork::run(const commit::Resume& /*order*/) {
  commit::RankStats stats = transferred_.stats;
  if (call_ != nullptr) {
    call_->free_source();
    stats.changed = !request_.is_catch_up && commit_source();
  }
  job_.epoch().local_peers.forget_rings();
  job_.epoch().deltas.commit(stamp_.attempt);
  if (receiver_ == nullptr) {
    return stats;
  }
  if (mode_ == Mode::staged) {
    install();
  }
  has_resumed_ = true;
  receiver_->target.commit(request_.version);
  if (!subset()) {
    receiver_->has_lost_untrained = false;
  }
  receiver_->engine.resume(request_.version);
  stats.pause_seconds = Seconds(Clock::now() - held_since_.value_or(Clock::now())).count();
  return stats;
}

bool PhaseWork::commit_source() {
  Sender& sender = *job_.sender();
  sender.committed.record(request_.version, *snapshot_, request_.subset.has_value());
  if (omission() != nullptr) {
    job_.epoch().delivered = snapshot_->digest_of(*omission());
  }
  const std::pair sent(subset(), transferred_.packed.value_or(0));
  return std::exchange(sender.last_sent, sent) != sent && transferred_.packed;
}

void PhaseWork::install() {
  close_gate();
  const std::shared_ptr<void> stream = choose_stream();
  // The version is committed, so neither an outcome nor `on_wait` may end this wait.
  const Wait wait =
      wait_with_timeout(job_.rank(), job_.options().timeout,
                        "for its GPU to copy the new version; look for a stuck kernel");
  receiver_->target.install(writes_, job_.sums(), for_events(wait),
                            [&] { progress_.note_progress(); });
  receiver_->engine.finish();
  for_events(wait)(*job_.device().record());
}

Done PhaseWork::run(const commit::Compare& order) {
  std::vector<plan::RankDigests> digests(job_.epoch().roster.size());
  for (const auto& [rank, bytes] : order.digests) {
    digests.at(rank) = decode<plan::RankDigests>(bytes);
  }
  verify_plan_.value().compare(digests);
  return {};
}

Done PhaseWork::run(const commit::FinishServers& /*order*/) {
  servers().finish(request_);
  return {};
}

Done PhaseWork::run(const commit::ResumeServers& /*order*/) {
  servers().resume(request_);
  return {};
}

Done PhaseWork::run(const commit::RecoverServers& order) {
  servers().recover(order);
  return {};
}

void PhaseWork::settle_engine(RecoveryAction recovery, const std::string& reason) {
  if (recovery == RecoveryAction::retire) {
    const std::unique_lock lock = awake_ ? std::move(awake_) : receiver_->sleep.lock_state();
    receiver_->target.abandon();
    receiver_->engine.retire(reason);
  } else if (awake_ && !has_resumed_) {
    if (recovery == RecoveryAction::stay_closed) {
      close_gate();
    } else if (!is_closed_) {
      held_since_.reset();
    }
    receiver_->target.abandon();
    receiver_->engine.back_out();
  }
}

void PhaseWork::close_gate() {
  if (receiver_ != nullptr) {
    receiver_->engine.invalidate();
    receiver_->target.invalidate(writes_, request_.version);
    is_closed_ = true;
  }
}

/// The hooks that stop and restart an engine stay on the thread's own stream, which the engine
/// probably shares. Copies, digests and layouts run while the result of this is held.
std::shared_ptr<void> PhaseWork::choose_stream() const {
  return is_background_thread() ? job_.device().use_side_stream() : nullptr;
}

void PhaseWork::await_stream() { for_events(progress_.waiter())(*job_.device().record()); }

}  // namespace weightcast::runtime
