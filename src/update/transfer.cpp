#include "update/transfer.hpp"

#include <exception>

#include "update/pipeline.hpp"

namespace weightcast::update {
namespace {

class Transfer {
 public:
  Transfer(Job& job, const plan::Itinerary& itinerary, Courier& courier)
      : job_(job),
        itinerary_(itinerary),
        courier_(courier),
        sums_(*job.sums),
        await_(for_events(courier.waiter())) {}

  Transferred run(protocol::Attempt attempt) {
    const bool streams = job_.source && job_.source->streams();
    BucketWork work{.pack = std::bind_front(&Transfer::pack, this),
                    .deliver = std::bind_front(&Transfer::deliver, this)};
    if (streams) {
      work.begin_wave = std::bind_front(&Transfer::read_wave, this);
    }

    sums_.begin();
    const std::shared_ptr<Ring> ring = job_.wire.ring;  // outlives an abort by the courier
    courier_.carry(job_.wire);
    Loans loans(*job_.neighbours, *job_.device, *ring, attempt);
    const protocol::Tally tally = run_pipeline(itinerary_, *ring, loans, courier_, work);
    if (streams) {
      read(Source::kAll, {});
    }
    unless_refused([&](Target& target) {
      for (const plan::Index parameter : itinerary_.unfed) {
        target.restore(parameter, itinerary_.writes[parameter]);
        target.post_process(parameter, sums_);
      }
      job_.engine->drop_caches();
    });
    sums_.settle(await_);
    await_(*job_.device->record());
    if (refusal_) {
      std::rethrow_exception(refusal_);
    }
    return {tally, packs_ > 0 ? std::optional(packed_) : std::nullopt};
  }

 private:
  void read_wave(std::span<const plan::Visit> visits) {
    std::vector<plan::Copy> copies;
    for (const plan::Visit& visit : visits) {
      copies.insert(copies.end(), visit.packs.begin(), visit.packs.end());
    }
    read(itinerary_.stream_ends.at(visits.front().wave - 1), copies);
  }

  void read(std::size_t end, std::span<const plan::Copy> copies) {
    try {
      job_.source->read(end, copies, [&] {
        courier_.check();
        courier_.note_progress();
      });
    } catch (const HookError&) {
      courier_.withdraw();  // a mere no would leave the others waiting for this rank's buckets
      throw Interrupted();
    }
    await_(*job_.device->record());  // the stream's collectives come before ours
  }

  void pack(const plan::Visit& visit, device::Slot& slot) {
    const std::vector<BoundCopy> copies = job_.source->bind(visit.packs);
    slot.pack(table_of(copies));
    for (const BoundCopy& copy : copies) {
      // A GPU reads later, when the slot may have moved on to another bucket.
      sums_.add(copy.memory == device::Memory::host ? in_bucket(copy, slot) : copy,
                (2 * packs_++) + 1, packed_);
    }
    sums_.launch();
  }

  void deliver(const plan::Visit& visit, device::Slot& slot) {
    unless_refused([&](Target& target) {
      for (const plan::Index parameter : visit.opens) {
        target.restore(parameter, itinerary_.writes[parameter]);
      }
      target.unpack(visit, slot, await_, sums_);
      for (const plan::Index parameter : visit.closes) {
        target.post_process(parameter, sums_);
        courier_.note_progress();
      }
    });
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
  Courier& courier_;
  DigestSums& sums_;
  device::Await await_;
  std::exception_ptr refusal_;
  std::uint64_t packs_ = 0;
  std::uint64_t packed_ = 0;
};

}  // namespace

Transferred transfer(Job& job, const plan::Itinerary& itinerary, protocol::Attempt attempt,
                     Courier& courier) {
  return Transfer(job, itinerary, courier).run(attempt);
}

}  // namespace weightcast::update
