#include "runtime/meeting/meeting.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/options.hpp"
#include "base/text.hpp"
#include "control/c10d_call.hpp"
#include "runtime/meeting/assembly.hpp"
#include "runtime/pipeline/readiness.hpp"
#include "transport/nccl.hpp"

namespace weightcast::runtime {
namespace {

/// The others wait for this rank even if its own join timeout is nonsense, so it has to tell them.
Seconds patience_of(const Options& options) {
  return is_valid_timeout(options.join_timeout) ? options.join_timeout : Options().join_timeout;
}

commit::Hello hello_of(const Job& job) {
  const transport::NcclSetup nccl = transport::describe_nccl();
  return {.host = job.world.host(),
          .memory_domain = device::memory_domain(),
          .gpu = job.device->identity(),
          .nccl = nccl.everywhere,
          .nccl_on_host = nccl.on_one_host,
          .switch_links = nccl.may_use_nvlink ? job.device->switch_links() : 0,
          .is_trainer = job.source != nullptr,
          .is_rollout = job.target != nullptr,
          .engine = job.engine_number,
          .settings = commit::describe_settings(job.options()),
          .nonce = control::fresh_id()};
}

std::map<int, Bytes> by_rank(std::vector<Bytes> parts) {
  std::map<int, Bytes> ranked;
  for (Bytes& part : parts) {
    ranked.emplace(static_cast<int>(ranked.size()), std::move(part));
  }
  return ranked;
}

void warn_of_idle_gpus(const Directory& directory, const Options& options) {
  const auto has_gpu = [](const auto& it) { return !it.second.gpu.empty(); };
  if (directory.transport != Transport::nccl && options.transport == Transport::automatic &&
      std::ranges::any_of(directory.hellos, has_gpu)) {
    log::warn(text("weights go over ", commit::name_of(directory.transport),
                   ", via the host, because ",
                   obstacle_to_nccl(directory.hellos, options).value()));
  }
}

Directory compile_directory(Job& job, const Casting& casting, Assembly& assembly) {
  Directory directory;
  directory.trainers = assembly.share([&] {
    check_options(job.options());
    casting.take_trainer();
    return job.source ? std::optional(job.source->manifest()) : std::nullopt;
  });
  directory.rollouts = assembly.share([&] {
    casting.take_rollout(directory.trainers);
    return job.target ? std::optional(job.target->manifest()) : std::nullopt;
  });
  const auto greet = [&] { return encode(hello_of(job)); };
  for (const auto& [rank, hello] : by_rank(assembly.together("introducing itself", greet))) {
    directory.hellos[rank] = decode<commit::Hello>(hello);
  }
  commit::check_settings(directory.hellos);
  return directory;
}

void await_connection(Job& job, InterruptCheck interrupts) {
  const Seconds timeout = job.options().timeout;
  const Clock::time_point deadline = deadline_in(timeout);
  for (const Backoff backoff; !job.wire.connection->established(); backoff.pause()) {
    interrupts.look();
    if (Clock::now() >= deadline) {
      throw LostRankError(job.rank,
                          text("rank ", job.rank, " got no connection within ", timeout.count(),
                               " s; check the network, or raise the timeout"));
    }
    std::ignore = job.wire.connection->poll();
  }
}

void plan_and_connect(Job& job, int coordinator, Assembly& assembly,
                      const InterruptCheck& interrupts) {
  // When the trainer has restarted, another thread may call `release()` meanwhile.
  const std::scoped_lock lock(job.wire_mutex);
  const std::map<int, Bytes> boards = by_rank(assembly.together("planning", [&] {
    job.epoch = std::make_unique<EpochState>(form_team(job.directory.hellos), job.directory,
                                             job.world, job.options());
    reserve_ring(job, job.epoch->schedule(std::nullopt));
    if (job.rank == coordinator && !job.options().trace.empty()) {
      job.trace.emplace(job.options().trace);
    }
    return job.epoch->local_peers.address();
  }));
  const std::vector<Bytes> invitations = assembly.together("meeting its neighbours", [&] {
    job.epoch->local_peers.meet(boards);
    return job.rank == coordinator ? job.epoch->connector->make_unique_id() : Bytes();
  });
  try {
    assembly.together("connecting", [&] {
      open_connection(job, job.epoch->schedule(std::nullopt), invitations[coordinator]);
      await_connection(job, interrupts);
      return Bytes();
    });
  } catch (...) {
    job.wire.abort();
    throw;
  }
}

void found(Job& job, const Casting& casting, const InterruptCheck& interrupts) {
  const Options& options = job.options();
  Assembly assembly(job.world.open_channel(), job.rank, job.world.size(), patience_of(options),
                    interrupts);
  job.channel = job.world.open_channel();  // last, so that late ranks get this one

  Directory& directory = job.directory = compile_directory(job, casting, assembly);
  const commit::Rules rules = form_rules(directory.hellos, options);
  directory.transport = choose_transport(directory.hellos, options, job.world.host_transport());
  if (job.rank == 0) {
    warn_of_idle_gpus(directory, options);
  }
  plan_and_connect(job, rules.coordinator, assembly, interrupts);
  job.participant = std::make_unique<commit::Participant>(rules, job.epoch->team, job.rank);
  if (job.keeps_door()) {
    job.world.door()->open(write_briefing(directory));
  }
}

void join_late(Job& job, const Casting& casting, world::Door& door,
               const InterruptCheck& interrupts) {
  const Options& options = job.options();
  check_options(options);
  const bool is_returning = job.target != nullptr;
  casting.take_trainer();
  if (job.source) {
    throw UsageError("a rank that comes late can only be in an engine; give it no Trainer");
  }
  world::Door::Briefing briefing = door.await_briefing(options.join_timeout, interrupts);
  job.channel = std::move(briefing.channel);
  job.directory = read_briefing(briefing.bytes);
  casting.take_rollout(job.directory.trainers);

  const commit::Hellos& founders = job.directory.hellos;
  const Introduction own{hello_of(job), job.target->manifest(), is_returning};
  commit::check_settings({*founders.begin(), {job.rank, own.hello}});
  const commit::Rules rules = form_rules(founders, options);
  door.introduce(encode(own), options.join_timeout, interrupts);
  job.participant = std::make_unique<commit::Participant>(rules, form_team(founders), job.rank);
}

}  // namespace

void meet(Job& job, const Casting& casting, const std::function<void()>& on_wait) {
  outside_update(job.rank, text("rank ", job.rank, " could not join"), [&] {
    if (world::Door* door = job.world.door(); door != nullptr && door->came_late()) {
      join_late(job, casting, *door, InterruptCheck(on_wait));
    } else {
      found(job, casting, InterruptCheck(on_wait));
    }
  });
  job.transport = job.directory.transport;
}

}  // namespace weightcast::runtime
