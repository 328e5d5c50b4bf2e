#include "runtime/pipeline/waves.hpp"

#include <algorithm>

namespace weightcast::runtime {

void or_abort(ProgressThread& progress, const std::function<void()>& work) {
  try {
    work();
    return;
  } catch (const HookError&) {
    progress.abort_attempt();
  } catch (const WeightsError&) {
    progress.abort_attempt();
  }
  throw Interrupted();
}

void read_wave(Job& job, const plan::RankSchedule& schedule, plan::Index wave,
               sender::Snapshot& snapshot, ProgressThread& progress) {
  std::vector<plan::Copy> copies;
  for (const plan::BucketOp& op :
       std::ranges::equal_range(schedule.ops, wave, {}, &plan::BucketOp::wave)) {
    copies.insert(copies.end(), op.packs.begin(), op.packs.end());
  }
  const std::vector<plan::Index>& ends = schedule.stream_ends;
  const std::function<void()> note = progress_of(progress);
  const device::Await await = for_events(progress.waiter());
  or_abort(progress, [&] {
    job.sender()->source.read(wave < ends.size() ? ends[wave - 1] : sender::Source::kAll, copies,
                              [&](plan::Index item) {
                                snapshot.launch(item + std::size_t{1}, [] {});
                                note();
                              });
    snapshot.settle(await);  // before any of these items is sent
  });
  await(*job.device().record());  // the stream's collectives come before ours
}

}  // namespace weightcast::runtime
