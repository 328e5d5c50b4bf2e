#include "update/pipeline/waves.hpp"

#include <algorithm>

namespace weightcast::update {

void or_withdraw(Courier& courier, const std::function<void()>& work) {
  try {
    work();
    return;
  } catch (const HookError&) {
    courier.withdraw();
  } catch (const WeightsError&) {
    courier.withdraw();
  }
  throw Interrupted();
}

void read_wave(Job& job, const plan::Itinerary& itinerary, plan::Index wave, Snapshot& snapshot,
               Courier& courier) {
  std::vector<plan::Copy> copies;
  for (const plan::Visit& visit :
       std::ranges::equal_range(itinerary.visits, wave, {}, &plan::Visit::wave)) {
    copies.insert(copies.end(), visit.packs.begin(), visit.packs.end());
  }
  const std::vector<plan::Index>& ends = itinerary.stream_ends;
  const std::function<void()> progress = progress_of(courier);
  const device::Await await = for_events(courier.waiter());
  or_withdraw(courier, [&] {
    job.source->read(wave < ends.size() ? ends[wave - 1] : Source::kAll, copies,
                     [&](plan::Index item) {
                       snapshot.launch(item + std::size_t{1}, [] {});
                       progress();
                     });
    snapshot.settle(await);  // before any of these items is sent
  });
  await(*job.device->record());  // the stream's collectives come before ours
}

}  // namespace weightcast::update
