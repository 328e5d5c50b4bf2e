#include "runtime/pipeline/transfer.hpp"

#include <exception>
#include <map>
#include <utility>

#include "runtime/pipeline/pipeline.hpp"
#include "runtime/pipeline/waves.hpp"
#include "sender/quantising_source.hpp"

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
        lengths_(transferred_lengths(schedule, lengths)),
        has_base_(!lengths.empty()),
        snapshot_(snapshot),
        progress_(progress),
        timeline_(timeline),
        sums_(job.sums()),
        await_(for_events(progress.waiter())),
        scratch_(job.buffers().scratch, job.device(), await_) {}

  TransferResult run(SlotLeases& leases) {
    const bool streams = job_.sender() != nullptr && job_.sender()->source.streams();
    BucketWork work{.pack = std::bind_front(&BucketTransfer::pack, this),
                    .deliver = std::bind_front(&BucketTransfer::deliver, this)};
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
        run_pipeline(schedule_, lengths_, *ring, leases, progress_, work);
    if (streams) {
      read(static_cast<plan::Index>(schedule_.stream_ends.size() + 1));
    }
    unless_refused([&](receiver::Target& target) {
      for (const plan::Index parameter : schedule_.bucketless) {
        restore(target, parameter);
        post_process(target, parameter);
      }
      if (job_.options().mode == Mode::in_place) {
        job_.receiver()->engine.finish();
        job_.receiver()->engine.drop_caches();
      }
    });
    sums_.settle(await_);
    await_(*job_.device().record());
    if (refusal_) {
      std::rethrow_exception(refusal_);
    }
    return summarise(stats);
  }

 private:
  /// A sum for each route and source. They stay put, as `DigestSums` needs.
  using Sums = std::map<std::pair<plan::Index, int>, std::uint64_t>;

  [[nodiscard]] TransferResult summarise(const commit::RankStats& stats) const {
    TransferResult result{.stats = stats, .packed = std::nullopt, .quantised = quantised_};
    if (job_.options().delta) {
      count_deltas(result.stats);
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

  void count_deltas(commit::RankStats& stats) const {
    stats.dense_bytes = schedule_.dense_bytes;
    for (const plan::BucketOp& op : schedule_.ops) {
      if (!op.patchable || op.packs.empty()) {
        continue;
      }
      if (is_patch(op)) {
        ++stats.patches;
      } else {
        (has_base_ ? stats.dense_bytes[DenseCause::many_changes] : stats.baseless_bytes) +=
            op.payload;
      }
    }
  }

  void read(plan::Index wave) {
    if (wave > 1) {  // the first was read before the pause
      const Timeline::Scope scope(timeline_, "read");
      read_wave(job_, schedule_, wave, *snapshot_, progress_);
    }
  }

  [[nodiscard]] std::size_t index_of(const plan::BucketOp& op) const {
    return &op - schedule_.ops.data();
  }
  [[nodiscard]] bool is_patch(const plan::BucketOp& op) const {
    return lengths_[index_of(op)] < op.bytes;
  }

  void pack_compared(const plan::BucketOp& op, device::Slot& slot) {
    Deltas::Packed& packed = job_.epoch().deltas.packed(index_of(op));
    slot.pack(table_of_bytes(is_patch(op) ? std::span(packed.patch) : packed.whole));
    packed_[{op.route, op.source}] += packed.checksum;
  }

  /// The checksum is of the patched tensors, so it vouches for the base too.
  void patch(const receiver::Target& target, const plan::BucketOp& op, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "patch", lengths_[index_of(op)]);
    patch_.resize(lengths_[index_of(op)]);
    slot.unpack(table_of_bytes(patch_), await_);
    const std::vector<BoundCopy> copies = target.bind(op);
    apply_patch(patch_, op, copies, scratch_);
    std::uint64_t& sum = arrived_[{op.route, op.source}];
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const std::uint64_t key = key_of(op, op.unpacks[i]);
      if (repeats_chunk(op, i)) {
        // A further place for one chunk adds nothing, unless it differs from the one before.
        const std::uint64_t own_key = key + (2 * i);
        sums_.add(copies[i], own_key, sum);
        sums_.add(copies[i - 1], -own_key, sum);
      } else {
        sums_.add(copies[i], key, sum);
      }
    }
    sums_.launch();
  }

  void pack(const plan::BucketOp& op, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "pack", op.payload);
    if (op.patchable) {
      pack_compared(op, slot);
      return;
    }
    std::vector<BoundCopy> copies;
    or_abort(progress_, [&] { copies = quantiser_.bind(job_.sender()->source, op.packs); });
    device::CopyTable table = table_of(copies);
    std::vector<std::uint64_t> digests(table.host.size());
    table.host_digests = digests;
    slot.pack(table);
    std::uint64_t& sum = packed_[{op.route, op.source}];
    for (std::size_t i = 0, on_host = 0; i < copies.size(); ++i) {
      const std::uint64_t key = key_of(op, op.packs[i]);
      const bool is_quantised = op.packs[i].quantised != nullptr;
      if (copies[i].memory == device::Memory::host) {
        const std::uint64_t share = key * digests[on_host++];
        sum += share;
        quantised_ += is_quantised ? share : 0;
      } else {
        // From the tensor: a GPU reads later, when the slot may have moved on to another bucket.
        sums_.add(copies[i], key, sum);
        if (is_quantised) {
          sums_.add_again(key, quantised_);
        }
      }
    }
    sums_.launch();
  }

  void deliver(const plan::BucketOp& op, device::Slot& slot) {
    unless_refused([&](receiver::Target& target) {
      for (const plan::Index parameter : op.opens) {
        restore(target, parameter);
      }
      if (is_patch(op)) {
        patch(target, op, slot);
      } else {
        unpack(target, op, slot);
      }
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
  std::vector<std::int64_t> lengths_;
  bool has_base_;
  sender::Snapshot* snapshot_;
  ProgressThread& progress_;
  Timeline& timeline_;
  DigestSums& sums_;
  device::Await await_;
  HostScratch scratch_;
  Bytes patch_;
  sender::QuantisingSource quantiser_{job_.rank()};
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
