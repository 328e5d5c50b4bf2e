#include <cstdio>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
#include <utility>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/models.hpp"
#include "cli/output.hpp"
#include "cli/values.hpp"
#include "cli/weights.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/layouts.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::cli {
namespace {

namespace fs = std::filesystem;

/// What rank 0 shows: a JSON line for each version, or a row of a table.
class Display {
 public:
  Display(const Request& request, Transport transport) : request_(request), transport_(transport) {
    if (!request.json) {
      bar_.emplace();
      print(text("Trainer ", format_sizes(request.trainer), " to rollout ",
                 format_sizes(request.rollout), ": ", name_of(request.options.schedule), " over ",
                 name_of(transport)));
      print_row({"version", "time", "pause", "most sent", "most received", "received at"});
    }
  }
  Display(const Display&) = delete;
  Display& operator=(const Display&) = delete;

  /// Shows the versions that arrived, even if a later one failed.
  ~Display() {
    bar_.reset();
    std::fputs(held_.c_str(), stdout);
    std::fflush(stdout);
  }

  void progress(std::string_view verb, Version version, double done_of_it) const {
    if (bar_) {
      const double done = static_cast<double>(version - 1) + done_of_it;
      bar_->draw(done / static_cast<double>(request_.steps),
                 text(verb, " version ", version, " of ", request_.steps));
    }
  }

  /// With `--check`, a version is added only once it has passed.
  void add(const Report& report) {
    if (request_.json) {
      nlohmann::ordered_json line{
          {"version", report.version},
          {"seconds", report.seconds},
          {"pause_seconds", report.pause_seconds},
          {"bytes_received_max", report.bytes_received_max},
          {"bytes_sent_max", report.bytes_sent_max},
          {"buckets", report.buckets},
          {"schedule", name_of(request_.options.schedule)},
          {"transport", name_of(transport_)},
          {"changed", report.changed},
      };
      if (request_.check) {
        line["checked"] = true;
      }
      print_json(line);
      return;
    }
    print_row(
        {text(report.version), format_seconds(report.seconds), format_seconds(report.pause_seconds),
         format_bytes(report.bytes_sent_max), format_bytes(report.bytes_received_max),
         format_rate(static_cast<double>(report.bytes_received_max) / report.seconds)},
        text(request_.check ? "  checked" : "", report.changed ? "" : "  (changed nothing)"));
  }

 private:
  void print_row(const std::vector<std::string>& cells, const std::string& remarks = "") {
    print(table_row(cells, 7) + remarks);
  }

  /// Lines reach the terminal through the launcher, and would race with the bar.
  void print(const std::string& line) {
    if (bar_->visible()) {
      held_ += line + '\n';
    } else {
      print_line(line);
    }
  }

  const Request& request_;
  Transport transport_;
  std::optional<ProgressBar> bar_;
  std::string held_;
};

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

/// Finds out now, not after the last update, that a dump could not be written.
void prepare_dump(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (error) {
    throw CheckpointError(
        text("cannot make the --dump folder ", file.parent_path().string(), ": ", error.message()));
  }
  if (fs::is_directory(file, error)) {
    throw CheckpointError(text("cannot write ", file.string(), ": it is a folder"));
  }
  const fs::path probe = text(file.string(), ".probe");
  write_safetensors(probe, {});
  fs::remove(probe);
}

/// A set of dumps with one missing would pass for a whole one, so all ranks keep theirs or none.
void dump_together(Job& job, const std::vector<Parameter>& parameters,
                   const std::optional<fs::path>& file) {
  try {
    job.together([&] {
      if (file) {
        dump(parameters, *file);
      }
    });
  } catch (...) {
    if (std::error_code ignored; file) {
      fs::remove(*file, ignored);
    }
    throw;
  }
}

Report receive(Broadcaster& broadcaster) {
  if (const std::optional<Report> report = broadcaster.receive()) {
    return *report;
  }
  throw LostRankError(0, "the trainer left before its last update");
}

}  // namespace

void sync(Job& job, const Request& request) {
  job.require_same(settings(request));
  job.set_timeout(request.options.timeout);
  const LayoutRule layouts = layout_rule(request.layout);

  std::optional<Models> models;
  job.together([&] { models = Models::open(request); });
  job.require_same(models->settings);
  const Model& model = models->model;
  model.check(request.trainer);
  model.check(request.rollout);
  check_rank_count(request, job.size());

  const Seat seat(request, job.rank());
  std::optional<fs::path> dump_file;
  if (request.dump && seat.engine) {
    dump_file = *request.dump / text("engine", *seat.engine, "-rank", seat.rank, ".safetensors");
  }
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
    if (dump_file) {
      prepare_dump(*dump_file);
    }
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

  const World world = mpi_world(MPI_COMM_WORLD);
  Broadcaster broadcaster =
      seat.engine ? Broadcaster(world, Rollout{.parameters = parameters, .engine = seat.engine},
                                request.options)
                  : Broadcaster(world, Trainer{shards}, request.options);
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
    const Report report = seat.engine ? receive(broadcaster) : broadcaster.update(version);
    if (request.check && seat.engine) {
      receive(broadcaster);
    } else if (request.check) {
      broadcaster.check();
    }
    if (display) {
      display->add(report);
    }
  }
  display.reset();
  dump_together(job, parameters, dump_file);
}

}  // namespace weightcast::cli
