#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/display.hpp"
#include "cli/dumps.hpp"
#include "cli/models.hpp"
#include "cli/mpi_job.hpp"
#include "cli/output.hpp"
#include "cli/values.hpp"
#include "cli/weights.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::cli {
namespace {

void check_rank_count(const Flags& flags, int launched) {
  const int trainers = flags.trainer.ranks();
  const int rollouts = flags.rollout.ranks();
  if (launched != trainers + rollouts) {
    throw UsageError(text("sync needs ", trainers + rollouts, " ranks (", trainers,
                          " for --trainer ", format_sizes(flags.trainer), " and ", rollouts,
                          " for --rollout ", format_sizes(flags.rollout), ") but has ", launched,
                          "; launch it as: mpirun -np ", trainers + rollouts,
                          " weightcast sync ..."));
  }
}

void check_min_engines(const Flags& flags, int rank) {
  const std::optional<int> least = flags.options.min_engines;
  if (least > flags.rollout.replicas) {
    throw UsageError(
        text("--min-engines is ", *least, ", but --rollout has replicas=", flags.rollout.replicas));
  }
  if (least && rank == 0 && !MpiJob::is_fault_tolerant()) {
    print_note("--min-engines needs mpirun --with-ft ulfm, or a lost rank ends the job");
  }
}

/// Sends or receives one version, and then checks it if that is asked for.
Report take_step(Broadcaster& broadcaster, MpiJob& job, const Flags& flags, Version version) {
  const bool receives = Placement(flags, job.rank()).engine.has_value();
  Report report = receives ? job.receive(broadcaster) : broadcaster.update(version);
  if (flags.check && receives) {
    job.receive(broadcaster);
  } else if (flags.check) {
    broadcaster.check();
  }
  return report;
}

void drop_engine(const DroppedEngine& dropped, MpiJob& job, const Flags& flags) {
  job.drop(dropped);
  if (job.rank() == 0) {
    std::ranges::for_each(dropped.ranks, [&](int rank) { remove_dump(flags, rank); });
  }
}

/// Applies `--min-engines` to ranks that were lost after the last update, which left `engines`.
/// Every rank comes to the same decision.
void drop_or_fail(const TextsByRank& lost, int engines, MpiJob& job, const Flags& flags) {
  std::map<std::optional<int>, DroppedEngine> dropped;
  for (const auto& [rank, reason] : lost) {
    const Placement placement(flags, rank);
    std::vector<int> ranks(flags.rollout.ranks_per_engine());
    std::iota(ranks.begin(), ranks.end(), rank - placement.rank);
    dropped.emplace(placement.engine, DroppedEngine{placement.engine, ranks, reason});
    if (!placement.engine ||
        engines - std::ssize(dropped) < flags.options.min_engines.value_or(engines)) {
      throw LostRankError(rank, reason);
    }
  }
  for (const auto& [number, engine] : dropped) {
    if (number == Placement(flags, job.rank()).engine) {
      throw DroppedError(job.rank(), "its engine was dropped, because " + engine.reason);
    }
    drop_engine(engine, job, flags);
    if (job.rank() == 0) {
      print_note(describe(engine));
    }
  }
}

}  // namespace

void sync(MpiJob& job, const Flags& flags) {
  const LayoutRule layouts = layout_rule(flags.layout);

  std::optional<Models> models;
  job.together([&] { models = Models::open(flags); });
  job.require_same(models->settings);
  const Model& model = models->model;
  model.check(flags.trainer);
  model.check(flags.rollout);
  check_rank_count(flags, job.size());
  check_min_engines(flags, job.rank());

  const Placement placement(flags, job.rank());
  const at::Device device = choose_device(job.local_rank());
  use_on_this_thread(device, job.cores());

  std::vector<Shard> shards;
  std::vector<Parameter> parameters;
  job.together([&] {
    prepare_dump(flags, job.rank());
    if (placement.engine) {
      parameters =
          allocate_poisoned(model.rollout_tensors(flags.rollout, placement.rank), layouts, device);
    } else {
      shards = allocate_shards(model.trainer_tensors(flags.trainer, placement.rank), device);
    }
  });

  if (job.rank() == 0) {
    note_unused_layouts(model, flags.layout);
  }

  Broadcaster broadcaster =
      placement.engine
          ? Broadcaster(job.world(), Rollout{.parameters = parameters, .engine = placement.engine},
                        job.options())
          : Broadcaster(job.world(), Trainer{shards}, job.options());
  // Between updates nobody waits for an engine, so a lost one is found by the next update.
  job.set_workers(flags.trainer.ranks());
  std::optional<Display> display;
  if (job.rank() == 0) {
    display.emplace(flags, broadcaster.transport());
  }

  int engines = 0;
  for (Version version = 1; version <= flags.steps; ++version) {
    if (display) {
      display->progress("reading", version, 0);
    }
    job.together([&] { load(shards, version, *models, flags); });
    if (display) {
      display->progress("sending", version, 0.5);
    }
    const Report report = take_step(broadcaster, job, flags, version);
    engines = report.engines;
    for (const DroppedEngine& dropped : report.dropped) {
      drop_engine(dropped, job, flags);
    }
    if (version == flags.steps) {
      job.set_workers(job.size());  // before printing, whose failure is shared in the next gather
    }
    if (display) {
      display->add(report);
    }
  }
  display.reset();

  // An incomplete set of dumps could be mistaken for a complete one, so if any rank fails to write
  // its dump, all remove theirs.
  try {
    const Group::Gathered gathered = job.gather_from_survivors([&] {
      write_dump(flags, job.rank(), parameters);
      return std::string();
    });
    drop_or_fail(gathered.lost, engines, job, flags);
  } catch (...) {
    remove_dump(flags, job.rank());
    throw;
  }
}

}  // namespace weightcast::cli
