#include <numeric>
#include <optional>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/display.hpp"
#include "cli/dumps.hpp"
#include "cli/models.hpp"
#include "cli/output.hpp"
#include "cli/receive.hpp"
#include "cli/values.hpp"
#include "cli/weights.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/layouts.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::cli {
namespace {

void check_rank_count(const Request& request, int launched) {
  const int trainers = request.trainer.ranks();
  const int rollouts = request.rollout.ranks();
  if (launched != trainers + rollouts) {
    throw UsageError(text("sync needs ", trainers + rollouts, " ranks (", trainers,
                          " for --trainer ", format_sizes(request.trainer), " and ", rollouts,
                          " for --rollout ", format_sizes(request.rollout), ") but has ", launched,
                          "; launch it as: mpirun -np ", trainers + rollouts,
                          " weightcast sync ..."));
  }
}

void check_min_engines(const Request& request, int rank) {
  const std::optional<int> least = request.options.min_engines;
  if (least > request.rollout.replicas) {
    throw UsageError(text("--min-engines is ", *least,
                          ", but --rollout has replicas=", request.rollout.replicas));
  }
  if (least && rank == 0 && !Job::outlives_a_rank()) {
    print_note("--min-engines needs mpirun --with-ft ulfm, or a lost rank ends the job");
  }
}

World make_world(const Job& job) {
  const Watchdog guard = job.guard("making the library's communicators");
  return mpi_world(MPI_COMM_WORLD);
}

/// One version, and its check.
Report take_step(Broadcaster& broadcaster, const Job& job, const Request& request,
                 Version version) {
  const bool receives = Seat(request, job.rank()).engine.has_value();
  Report report = receives ? receive(broadcaster, job) : broadcaster.update(version);
  if (request.check && receives) {
    receive(broadcaster, job);
  } else if (request.check) {
    broadcaster.check();
  }
  return report;
}

void forget(const DroppedEngine& dropped, Job& job, const Request& request) {
  job.go_on_without(dropped.ranks);
  for (const int rank : dropped.ranks) {
    remove_dump(request, rank);
  }
}

/// Holds `--min-engines` after the last update, when the library is no longer there to.
Job::Triage triage(Job& job, const Request& request, int engines) {
  return [&job, &request, engines](int lost, const std::string& reason) mutable {
    const Seat seat(request, lost);
    if (!seat.engine || engines <= request.options.min_engines.value_or(engines)) {
      return std::vector<int>();
    }
    --engines;
    DroppedEngine dropped{seat.engine, std::vector<int>(request.rollout.ranks_per_engine()),
                          reason};
    std::iota(dropped.ranks.begin(), dropped.ranks.end(), lost - seat.rank);
    print_note(describe(dropped));
    forget(dropped, job, request);
    return dropped.ranks;
  };
}

}  // namespace

void sync(Job& job, const Request& request) {
  const LayoutRule layouts = layout_rule(request.layout);

  std::optional<Models> models;
  job.together([&] { models = Models::open(request); });
  job.require_same(models->settings);
  const Model& model = models->model;
  model.check(request.trainer);
  model.check(request.rollout);
  check_rank_count(request, job.size());
  check_min_engines(request, job.rank());

  const Seat seat(request, job.rank());
  const at::Device device = choose_device(job.local_rank());
  use_on_this_thread(device, job.cores());
  const auto together = [&](const std::function<void()>& work) {
    job.together([&] {
      use_on_this_thread(device, job.cores());
      work();
    });
  };

  std::vector<Shard> shards;
  std::vector<Parameter> parameters;
  together([&] {
    prepare_dump(request, job.rank());
    if (seat.engine) {
      parameters =
          allocate_poisoned(model.rollout_tensors(request.rollout, seat.rank), layouts, device);
    } else {
      shards = allocate_shards(model.trainer_tensors(request.trainer, seat.rank), device);
    }
  });

  if (job.rank() == 0) {
    note_idle_layouts(model, request.layout);
  }

  const World world = make_world(job);
  Broadcaster broadcaster =
      seat.engine ? Broadcaster(world, Rollout{.parameters = parameters, .engine = seat.engine},
                                request.options)
                  : Broadcaster(world, Trainer{shards}, request.options);
  // Between updates nobody waits for an engine, so it is the library that finds one lost.
  job.set_workers(request.trainer.ranks());
  std::optional<Display> display;
  if (job.rank() == 0) {
    display.emplace(request, broadcaster.transport());
  }

  for (Version version = 1; version <= request.steps; ++version) {
    if (display) {
      display->progress("reading", version, 0);
    }
    together([&] { load(shards, version, *models, request); });
    if (display) {
      display->progress("sending", version, 0.5);
    }
    const Report report = take_step(broadcaster, job, request, version);
    if (display) {
      for (const DroppedEngine& dropped : report.dropped) {
        forget(dropped, job, request);
      }
      job.set_triage(triage(job, request, report.engines));
      display->add(report);
    }
  }
  display.reset();
  job.set_workers(job.size());
  dump_together(job, request, parameters);
}

}  // namespace weightcast::cli
