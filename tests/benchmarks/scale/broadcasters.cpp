// The rows whose ranks are real Broadcasters. Each engine has one rank, and holds every tensor.
#include <ATen/ops/zeros.h>
#include <mpi.h>

#include <atomic>
#include <numeric>
#include <set>
#include <thread>

#include "benchmarks/measuring.hpp"
#include "benchmarks/scale/processes.hpp"
#include "benchmarks/scale/rows.hpp"
#include "plan/links.hpp"
#include "receiver/target.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::benchmark {
namespace {

/// The trainer's ranks come first, and each holds some rows of every tensor.
struct RowShardedJob {
  int trainers = 1;
  int engines = 1;
  int tensors = 1;
  std::int64_t columns = 8;
  Options options = {};

  static constexpr std::int64_t kRowsPerRank = 4;

  [[nodiscard]] int size() const { return trainers + engines; }

  [[nodiscard]] std::vector<Shard> shards(int rank) const {
    const std::int64_t rows = kRowsPerRank * trainers;
    const bool trains = rank < trainers;
    std::vector<Shard> shards;
    shards.reserve(tensors);
    for (int tensor = 0; tensor < tensors; ++tensor) {
      shards.push_back({.name = text("model.layers.", tensor / 30, ".mlp.experts.", tensor % 30,
                                     ".up_proj.weight"),
                        .shape = {rows, columns},
                        .offset = {trains ? rank * kRowsPerRank : 0, 0},
                        .view = at::zeros({trains ? kRowsPerRank : rows, columns}, at::kInt)});
    }
    return shards;
  }

  [[nodiscard]] World join(int rank, const StoreAccess& access) const {
    return rank < trainers
               ? join_trainer(access.connect(), {rank, trainers, engines}, access.options)
               : join_engine(access.connect(), {.engine = rank - trainers}, access.options);
  }
};

std::vector<Parameter> parameters_of(const std::vector<Shard>& shards) {
  std::vector<Parameter> parameters;
  parameters.reserve(shards.size());
  for (const Shard& shard : shards) {
    parameters.push_back(Parameter::from_shards(shard.name, {shard}));
  }
  return parameters;
}

/// One rank of such a job. Every word of its weights depends on the version and on its place.
class RealRank {
 public:
  RealRank(const RowShardedJob& job, const World& world)
      : trains_(world.rank() < job.trainers),
        shards_(job.shards(world.rank())),
        broadcaster_(trains_ ? Broadcaster(world, Trainer{.shards = shards_}, job.options)
                             : Broadcaster(world, Rollout{.parameters = parameters_of(shards_)},
                                           job.options)) {}

  [[nodiscard]] bool trains() const { return trains_; }
  [[nodiscard]] Broadcaster& broadcaster() { return broadcaster_; }

  /// Sends or receives a version, and returns the seconds of the call.
  double update(Version version) {
    if (trains_) {
      visit(version, [](std::uint32_t& word, std::uint32_t right) { word = right; });
      return seconds([&] { broadcaster_.update(version); });
    }
    const double time = seconds([&] { std::ignore = broadcaster_.receive(); });
    verify(version);
    return time;
  }

  void verify(Version version) const {
    require(broadcaster_.gate().version() == version, "each engine serves the version just sent");
    visit(version, [](std::uint32_t word, std::uint32_t right) {
      require(word == right, "each engine has the trainer's bytes");
    });
  }

 private:
  void visit(Version version, const auto& visitor) const {
    auto start = static_cast<std::uint32_t>(version) * 0x85EBCA6BU;
    for (const Shard& shard : shards_) {
      auto* words = static_cast<std::uint32_t*>(shard.view.data_ptr());
      for (std::int64_t i = 0; i < shard.view.numel(); ++i) {
        visitor(words[i],
                start + static_cast<std::uint32_t>((shard.offset[0] * shard.shape[1]) + i));
      }
      start += 0x9E3779B1U;
    }
  }

  bool trains_;
  std::vector<Shard> shards_;
  Broadcaster broadcaster_;
};

/// How many ranks each one sends to or receives from, by the plan.
std::vector<int> count_peers(const RowShardedJob& job) {
  std::vector<int> engines(job.size());
  std::iota(engines.begin(), engines.end(), 0);
  plan::Roster roster(std::vector<int>(job.size()), engines);
  plan::Manifest wants;
  for (const Parameter& parameter : parameters_of(job.shards(job.trainers))) {
    receiver::describe(parameter, NameSet({}), wants);
  }
  roster.add(plan::Side::rollout, wants, {engines.begin() + job.trainers, engines.end()});
  for (int rank = 0; rank < job.trainers; ++rank) {
    plan::Manifest offers;
    for (const Shard& shard : job.shards(rank)) {
      offers.entries.push_back({{shard.name, DType::int32, shard.shape},
                                {shard.offset, {RowShardedJob::kRowsPerRank, job.columns}}});
    }
    roster.add(plan::Side::trainer, offers, {rank});
  }
  std::vector<int> counts;
  for (const plan::Links& links : find_links(roster, make_plan(roster, job.options))) {
    std::set<int> peers;
    for (const plan::Link& link : links) {
      peers.insert(link.peer);
    }
    counts.push_back(static_cast<int>(peers.size()));
  }
  return counts;
}

/// Returns an engine's wake-ups in a second, between two updates. `meet` waits for all ranks.
double count_wake_ups(RowShardedJob job, const World& world, const IdlePeriod& period,
                      const std::function<void()>& meet) {
  std::atomic<int> hook_calls = 0;
  job.options.on_wait = [&] { ++hook_calls; };
  RealRank rank(job, world);
  if (rank.trains()) {
    rank.update(1);
    meet();
    rank.update(2);
    return 0;
  }
  std::atomic<Version> served = 0;
  const std::jthread service = rank.broadcaster().serve(
      {.on_update =
           [&](const Report& report) {
             rank.verify(report.version);
             served = report.version;
             served.notify_one();
           },
       .on_error = [](const Error& error) { require(false, text("not: ", error.what())); }});
  served.wait(0);
  std::this_thread::sleep_for(period.settle);
  const std::int64_t before = count_context_switches();
  const double time = seconds([&] { std::this_thread::sleep_for(period.counted); });
  const std::int64_t switches = count_context_switches() - before - 1;  // one is this thread's
  meet();
  served.wait(1);
  require(hook_calls > 0, "an idle engine runs its on_wait hook");
  return static_cast<double>(switches) / time;
}

}  // namespace

Record measure_join(int trainers, int engines, int tensors) {
  const RowShardedJob job{trainers, engines, tensors};
  const Barrier barrier(job.size());
  std::int64_t& after = share<std::int64_t>(1)[0];
  const std::int64_t before = count_loopback_bytes();
  run_processes(job.size(), [&](int index, const StoreAccess& access) {
    RealRank rank(job, job.join(index, access));
    barrier.wait();
    if (index == 0) {
      after = count_loopback_bytes();
    }
    barrier.wait();
    rank.update(1);
  });
  return {{"bytes", after - before}};
}

Record measure_latency(int updates, bool share_rings) {
  const RowShardedJob job{.columns = 1024 / (RowShardedJob::kRowsPerRank * size_of(DType::int32)),
                          .options = {.share_rings = share_rings}};
  const std::span<double> times = share<double>(updates);
  run_processes(job.size(), [&](int index, const StoreAccess& access) {
    RealRank rank(job, job.join(index, access));
    for (int step = 0; step < updates; ++step) {
      if (rank.trains()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));  // so that every thread sleeps
        times[step] = rank.update(step + 1);
      } else {
        rank.update(step + 1);
      }
    }
  });
  return {{"seconds", std::vector(times.begin(), times.end())}};
}

Record measure_descriptors(int trainers, int engines) {
  const RowShardedJob job{trainers, engines, /*tensors=*/8, /*columns=*/8, {.share_rings = false}};
  const Barrier barrier(job.size());
  const std::span<int> counts = share<int>(job.size());
  run_processes(job.size(), [&](int index, const StoreAccess& access) {
    const int inherited = count_descriptors();
    RealRank rank(job, job.join(index, access));
    rank.update(1);
    counts[index] = count_descriptors() - inherited;
    barrier.wait();
  });
  return {{"descriptors", std::vector(counts.begin(), counts.end())}, {"peers", count_peers(job)}};
}

Record measure_idle_over_store(const IdlePeriod& period, bool is_elastic) {
  const RowShardedJob job{.engines = 2,
                          .options = {.min_engines = is_elastic ? std::optional(1) : std::nullopt}};
  const Barrier barrier(job.size());
  const std::span<double> rates = share<double>(job.size());
  run_processes(job.size(), [&](int index, StoreAccess access) {
    access.options.elastic = is_elastic;
    rates[index] = count_wake_ups(job, job.join(index, access), period, [&] { barrier.wait(); });
  });
  return {{"wake_ups", std::ranges::max(rates)}};
}

Record measure_idle_under_mpi(const IdlePeriod& period) {
  int threading = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading);
  const auto meet = [] {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int is_done = 0; is_done == 0; MPI_Test(&request, &is_done, MPI_STATUS_IGNORE)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  };
  Record record;
  {
    const World world = mpi_world(MPI_COMM_WORLD);
    const double rate = count_wake_ups({.engines = world.size() - 1}, world, period, meet);
    if (world.rank() == world.size() - 1) {
      record = {{"wake_ups", rate}};
    }
  }
  MPI_Finalize();
  return record;
}

}  // namespace weightcast::benchmark
