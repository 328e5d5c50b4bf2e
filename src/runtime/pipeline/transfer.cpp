#include "runtime/pipeline/transfer.hpp"

#include <exception>
#include <map>
#include <utility>

#include "binding/user_code.hpp"
#include "layout/gpu_quantiser.hpp"
#include "runtime/pipeline/packer.hpp"
#include "runtime/pipeline/patcher.hpp"
#include "runtime/pipeline/pipeline.hpp"
#include "runtime/pipeline/tensor_slots.hpp"
#include "runtime/pipeline/waves.hpp"

namespace weightcast::runtime {
namespace {

class BucketTransfer {
 public:
  BucketTransfer(Job& job, const plan::RankSchedule& schedule,
                 const std::vector<plan::Write>& writes, const commit::Lengths& lengths,
                 sender::Snapshot* snapshot, ProgressThread& progress, Timeline& timeline)
      : job_(job),
        schedule_(schedule),
        writes_(writes),
        snapshot_(snapshot),
        progress_(progress),
        timeline_(timeline),
        sums_(job.sums()),
        await_(for_events(progress.waiter())),
        packer_(job, progress),
        patcher_(job, schedule, lengths, await_) {}

  TransferResult run(SlotLeases& leases) {
    const bool streams = job_.sender() != nullptr && job_.sender()->source.streams();
    BucketWork work{.pack = std::bind_front(&BucketTransfer::pack, this),
                    .unpack = std::bind_front(&BucketTransfer::deliver, this),
                    .post_process = std::bind_front(&BucketTransfer::close, this)};
    std::optional<TensorSlots> tensor_slots;
    if (job_.epoch().connector->takes_any_buffer()) {
      tensor_slots.emplace(job_);
      work.slot_in_tensor = std::bind_front(&TensorSlots::find, &*tensor_slots);
    }
    if (streams) {
      work.begin_wave = std::bind_front(&BucketTransfer::read, this);
    }

    if (job_.sender() != nullptr) {
      job_.sender()->source.expect(schedule_, /*patchable=*/false);
    }
    sums_.begin();
    const std::shared_ptr<Ring> ring =
        job_.buffers().wire.ring;  // outlives an abort by the progress thread
    progress_.drive(job_.buffers().wire, commit::Phase::transfer);
    const commit::RankStats stats =
        run_pipeline(schedule_, patcher_.lengths(), *ring, leases, progress_, work);
    if (streams) {
      read(static_cast<plan::Index>(schedule_.stream_ends.size() + 1));
    }
    unless_refused([&](receiver::Target& target) {
      for (const plan::Index parameter : schedule_.bucketless) {
        restore(target, parameter);
        post_process(target, parameter);
      }
      if (gpu_quantiser_.has_unchecked()) {
        await_(*job_.device().record());
        run_user_code(job_.rank(), [&] { gpu_quantiser_.check(); }, "quantising");
      }
      if (job_.options().mode == Mode::in_place) {
        job_.receiver()->engine.finish();
        job_.receiver()->engine.drop_caches();
      }
    });
    sums_.settle(await_);
    await_(*job_.device().record());
    packer_.confirm_finite();
    if (refusal_) {
      std::rethrow_exception(refusal_);
    }
    return summarise(stats);
  }

 private:
  /// A sum for each route and source. A map never moves its values, which `DigestSums` requires.
  using Sums = std::map<std::pair<plan::Index, int>, std::uint64_t>;

  [[nodiscard]] TransferResult summarise(const commit::RankStats& stats) const {
    TransferResult result{.stats = stats, .packed = std::nullopt, .quantised = quantised_};
    if (job_.options().delta) {
      patcher_.count(result.stats);
    }
    for (const auto& [key, digest] : packed_) {
      result.packed = result.packed.value_or(0) + digest;
      if (job_.options().checksums) {
        result.checksums.packed.push_back({key.first, key.second, digest});
      }
    }
    for (const auto& [key, digest] : arrived_) {
      result.checksums.arrived.push_back({key.first, key.second, digest});
    }
    return result;
  }

  void read(plan::Index wave) {
    if (wave > 1) {  // the first was read before the pause
      const Timeline::Scope scope(timeline_, "read");
      read_wave(job_, schedule_, wave, *snapshot_, progress_);
    }
  }

  void pack(const plan::BucketOp& op, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "pack", op.payload);
    std::uint64_t& sum = packed_[{op.route, op.source}];
    if (op.patchable) {
      patcher_.pack(op, slot, sum, quantised_);
    } else {
      packer_.pack(op, slot, sum, quantised_);
    }
  }

  void deliver(const plan::BucketOp& op, device::Slot& slot) {
    unless_refused([&](receiver::Target& target) {
      for (const plan::Index parameter : op.opens) {
        restore(target, parameter);
      }
      if (patcher_.is_patch(op)) {
        const Timeline::Scope scope(timeline_, "patch", patcher_.length_of(op));
        patcher_.apply(target, op, slot, arrived_[{op.route, op.source}]);
      } else {
        unpack(target, op, slot);
      }
    });
  }

  void close(const plan::BucketOp& op) {
    unless_refused([&](receiver::Target& target) {
      for (const plan::Index parameter : op.closes) {
        post_process(target, parameter);
        progress_.note_progress();
      }
    });
  }

  void restore(receiver::Target& target, plan::Index parameter) {
    const Timeline::Scope scope(timeline_, "restore",
                                receiver::canonical_bytes(target.held()[parameter].parameter));
    target.restore(parameter, writes_[parameter], schedule_.quantisers);
  }

  void unpack(receiver::Target& target, const plan::BucketOp& op, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "unpack", op.payload);
    target.unpack(op, slot, await_, sums_,
                  job_.options().checksums ? &arrived_[{op.route, op.source}] : nullptr);
  }

  void post_process(receiver::Target& target, plan::Index parameter) {
    const Timeline::Scope scope(timeline_, "post-process",
                                receiver::canonical_bytes(target.held()[parameter].parameter));
    const layouts::GpuQuantiser::Scope checked_before_the_vote(gpu_quantiser_);
    target.post_process(parameter, sums_);
  }

  /// After a layout or a hook has thrown, this rank only relays, so that nobody hangs.
  void unless_refused(const std::function<void(receiver::Target&)>& work) {
    try {
      if (job_.receiver() && !refusal_) {
        work(job_.receiver()->target);
      }
    } catch (const HookError&) {
      refusal_ = std::current_exception();
    }
  }

  Job& job_;
  const plan::RankSchedule& schedule_;
  const std::vector<plan::Write>& writes_;
  sender::Snapshot* snapshot_;
  ProgressThread& progress_;
  Timeline& timeline_;
  DigestSums& sums_;
  device::Await await_;
  Packer packer_;
  Patcher patcher_;
  layouts::GpuQuantiser gpu_quantiser_;  // for the engine's layouts
  std::exception_ptr refusal_;
  Sums packed_;
  std::uint64_t quantised_ = 0;
  Sums arrived_;
};

}  // namespace

TransferResult transfer(Job& job, const plan::RankSchedule& schedule,
                        const std::vector<plan::Write>& writes, const commit::Lengths& lengths,
                        sender::Snapshot* snapshot, SlotLeases& leases, ProgressThread& progress,
                        Timeline& timeline) {
  return BucketTransfer(job, schedule, writes, lengths, snapshot, progress, timeline).run(leases);
}

}  // namespace weightcast::runtime
