#include "update/pipeline/transfer.hpp"

#include <exception>
#include <map>
#include <utility>

#include "update/pipeline/pipeline.hpp"
#include "update/pipeline/waves.hpp"
#include "update/trainer/feed.hpp"

namespace weightcast::update {
namespace {

class Transfer {
 public:
  Transfer(Job& job, const plan::Itinerary& itinerary, const std::vector<plan::Write>& writes,
           const protocol::Lengths& lengths, Snapshot* snapshot, Courier& courier,
           Timeline& timeline)
      : job_(job),
        itinerary_(itinerary),
        writes_(writes),
        lengths_(lengths_on_wire(itinerary, lengths)),
        snapshot_(snapshot),
        courier_(courier),
        timeline_(timeline),
        sums_(*job.sums),
        await_(for_events(courier.waiter())),
        workbench_(job.bench_memory, *job.device, await_) {}

  Transferred run(Loans& loans) {
    const bool streams = job_.source && job_.source->streams();
    BucketWork work{.pack = std::bind_front(&Transfer::pack, this),
                    .deliver = std::bind_front(&Transfer::deliver, this)};
    if (streams) {
      work.begin_wave = std::bind_front(&Transfer::read, this);
    }

    sums_.begin();
    const std::shared_ptr<Ring> ring = job_.wire.ring;  // outlives an abort by the courier
    courier_.carry(job_.wire, protocol::Phase::transfer);
    const protocol::Tally tally = run_pipeline(itinerary_, lengths_, *ring, loans, courier_, work);
    if (streams) {
      read(static_cast<plan::Index>(itinerary_.stream_ends.size() + 1));
    }
    unless_refused([&](Target& target) {
      for (const plan::Index parameter : itinerary_.unfed) {
        restore(target, parameter);
        post_process(target, parameter);
      }
      if (job_.options().mode == Mode::in_place) {
        job_.engine->drop_caches();
      }
    });
    sums_.settle(await_);
    await_(*job_.device->record());
    if (refusal_) {
      std::rethrow_exception(refusal_);
    }
    return summarise(tally);
  }

 private:
  /// A sum for each route and source. They stay put, as `DigestSums` needs.
  using Sums = std::map<std::pair<plan::Index, int>, std::uint64_t>;

  [[nodiscard]] Transferred summarise(const protocol::Tally& tally) const {
    Transferred result{.tally = tally, .packed = std::nullopt, .quantised = quantised_};
    result.tally.patches = patches_;
    for (const auto& [way, digest] : packed_) {
      result.packed = result.packed.value_or(0) + digest;
      if (job_.options().checksums) {
        result.checksums.push_back({way.first, way.second, true, digest});
      }
    }
    for (const auto& [way, digest] : arrived_) {
      result.checksums.push_back({way.first, way.second, false, digest});
    }
    return result;
  }

  void read(plan::Index wave) {
    if (wave > 1) {  // the first was read before the pause
      const Timeline::Scope scope(timeline_, "read");
      read_wave(job_, itinerary_, wave, *snapshot_, courier_);
    }
  }

  [[nodiscard]] std::size_t index_of(const plan::Visit& visit) const {
    return &visit - itinerary_.visits.data();
  }
  [[nodiscard]] bool is_patch(const plan::Visit& visit) const {
    return lengths_[index_of(visit)] < visit.bytes;
  }

  void pack_compared(const plan::Visit& visit, device::Slot& slot) {
    Deltas::Packed& packed = job_.crew->deltas.packed(index_of(visit));
    slot.pack(table_of(is_patch(visit) ? std::span(packed.patch) : packed.whole));
    packed_[{visit.route, visit.source}] += packed.checksum;
    patches_ += is_patch(visit) ? 1 : 0;
  }

  /// The checksum is of the patched tensors, so it vouches for the base too.
  void patch(const Target& target, const plan::Visit& visit, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "patch", lengths_[index_of(visit)]);
    patch_.resize(lengths_[index_of(visit)]);
    slot.unpack(table_of(patch_), await_);
    const std::vector<BoundCopy> copies = target.bind(visit);
    apply_patch(patch_, visit, copies, workbench_);
    std::uint64_t& sum = arrived_[{visit.route, visit.source}];
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const std::uint64_t key = key_of(visit, visit.unpacks[i]);
      if (repeats_chunk(visit, i)) {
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

  void pack(const plan::Visit& visit, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "pack", visit.payload);
    if (visit.patchable) {
      pack_compared(visit, slot);
      return;
    }
    std::vector<BoundCopy> copies;
    or_withdraw(courier_, [&] { copies = feed_.bind(*job_.source, visit.packs); });
    device::CopyTable table = table_of(copies);
    std::vector<std::uint64_t> digests(table.host.size());
    table.host_digests = digests;
    slot.pack(table);
    std::uint64_t& sum = packed_[{visit.route, visit.source}];
    for (std::size_t i = 0, on_host = 0; i < copies.size(); ++i) {
      const std::uint64_t key = key_of(visit, visit.packs[i]);
      const bool is_quantised = visit.packs[i].coding.has_value();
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

  void deliver(const plan::Visit& visit, device::Slot& slot) {
    unless_refused([&](Target& target) {
      for (const plan::Index parameter : visit.opens) {
        restore(target, parameter);
      }
      if (is_patch(visit)) {
        patch(target, visit, slot);
      } else {
        unpack(target, visit, slot);
      }
      for (const plan::Index parameter : visit.closes) {
        post_process(target, parameter);
        courier_.note_progress();
      }
    });
  }

  void restore(Target& target, plan::Index parameter) {
    const Timeline::Scope scope(timeline_, "restore",
                                canonical_bytes(target.held()[parameter].parameter));
    target.restore(parameter, writes_[parameter], itinerary_.encoded[parameter]);
  }

  void unpack(Target& target, const plan::Visit& visit, device::Slot& slot) {
    const Timeline::Scope scope(timeline_, "unpack", visit.payload);
    target.unpack(visit, slot, await_, sums_,
                  job_.options().checksums ? &arrived_[{visit.route, visit.source}] : nullptr);
  }

  void post_process(Target& target, plan::Index parameter) {
    const Timeline::Scope scope(timeline_, "post-process",
                                canonical_bytes(target.held()[parameter].parameter));
    target.post_process(parameter, sums_);
  }

  /// After a layout or a hook has thrown, this rank only relays, so that nobody hangs.
  void unless_refused(const std::function<void(Target&)>& work) {
    try {
      if (job_.target && !refusal_) {
        work(*job_.target);
      }
    } catch (const HookError&) {
      refusal_ = std::current_exception();
    }
  }

  Job& job_;
  const plan::Itinerary& itinerary_;
  const std::vector<plan::Write>& writes_;
  std::vector<std::int64_t> lengths_;
  Snapshot* snapshot_;
  Courier& courier_;
  Timeline& timeline_;
  DigestSums& sums_;
  device::Await await_;
  Workbench workbench_;
  Bytes patch_;
  std::int64_t patches_ = 0;
  Feed feed_{job_.rank};
  std::exception_ptr refusal_;
  Sums packed_;
  std::uint64_t quantised_ = 0;
  Sums arrived_;
};

}  // namespace

Transferred transfer(Job& job, const plan::Itinerary& itinerary,
                     const std::vector<plan::Write>& writes, const protocol::Lengths& lengths,
                     Snapshot* snapshot, Loans& loans, Courier& courier, Timeline& timeline) {
  return Transfer(job, itinerary, writes, lengths, snapshot, courier, timeline).run(loans);
}

}  // namespace weightcast::update
