// The rows for very many ranks. Their World, join, progress thread and commit are the real ones.
// A member answers each order at once, from the one plan, and moves no weights.
#include <sched.h>

#include <thread>

#include "base/text.hpp"
#include "benchmarks/scale/planned_job.hpp"
#include "benchmarks/scale/processes.hpp"
#include "benchmarks/scale/rows.hpp"
#include "membership/admission.hpp"
#include "membership/rendezvous/store_world.hpp"
#include "membership/topology.hpp"
#include "runtime/join.hpp"

namespace weightcast::benchmark {
namespace {

/// Rank 0 has a process to itself, and the other ranks are threads of this many more. With fewer,
/// the kernel would spend most of the run searching each process's small table of futexes.
constexpr int kMemberProcesses = 32;
constexpr std::size_t kNcclIdBytes = 128;

class MemberWithoutWeights {
 public:
  MemberWithoutWeights(const PlannedJob& job, int rank, const StoreAccess& access)
      : job_(job),
        rank_(rank),
        self_(job.view.members.at(rank)),
        world_(membership::store_backend(access.connect(), {.host = self_.host, .seat = self_.seat},
                                         access.options)),
        progress_(world_->open_channel(), {.timeout = options_.timeout}, rank, join_config()) {
    require(world_->rank() == rank, "each member has the rank that the plan gave it");
    const auto describe = [&](const membership::JobConfig& /*config*/, membership::Member& member) {
      const control::Address address = member.address;
      member = self_;
      member.address = address;
      return manifest(self_.wants);
    };
    runtime::join(progress_, *world_, options_, {[&] { return manifest(self_.offers); }, describe});
    take_part({.kind = commit::CallKind::setup});
    require(has_view_, "each member gets the view of the job");
  }

  void update(Version version) {
    const commit::Outcome outcome = take_part({.version = version});
    require(outcome.reached == commit::Phase::resume && resumed_ == version &&
                outcome.stats.engines == job_.view.members.at(0).seat.engines,
            "each member commits each update");
  }

 private:
  [[nodiscard]] membership::JoinService::Config join_config() const {
    membership::JoinService::Config config = runtime::require_all(*world_);
    config.settings = membership::describe_settings(options_);
    config.settle = [this](membership::View& first) {
      membership::Admission(options_, world_->host_transport()).settle(first);
      require(first.manifests == job_.view.manifests && first.transport == job_.view.transport,
              "the job that forms is the one that was planned");
    };
    return config;
  }

  [[nodiscard]] std::optional<Bytes> manifest(std::optional<membership::ManifestId> id) const {
    return id ? std::optional(job_.view.manifests.at(*id)) : std::nullopt;
  }

  commit::Outcome take_part(const commit::Request& request) {
    const runtime::ProgressThread::Activity activity(progress_, {});
    progress_.with_protocol([&](commit::RankProtocol& protocol) {
      if (self_.is_trainer() || request.kind == commit::CallKind::setup) {
        protocol.participant().begin(request, Clock::now());
        protocol.participant().announce(Clock::now());
      } else {
        protocol.participant().listen(0, Clock::now());
      }
    });
    while (true) {
      commit::Instruction instruction = progress_.next().value();
      if (auto* outcome = std::get_if<commit::Outcome>(&instruction)) {
        require(!outcome->fault, text("not: ", outcome->fault.value_or(Fault()).message));
        return std::move(*outcome);
      }
      const auto& order = std::get<commit::Order>(instruction);
      progress_.answer({.stamp = order.stamp, .phase = order.phase(), .reply = reply_to(order)});
    }
  }

  commit::Reply reply_to(const commit::Order& order) {
    switch (order.phase()) {
      case commit::Phase::prepare: {
        const commit::Prepare& prepare = *order.prepare();
        has_view_ |= !prepare.view.empty();
        announced_ = prepare.request.version;
        return prepare.request.kind == commit::CallKind::setup
                   ? commit::Prepared{.plan = job_.prepared[rank_].plan, .is_disconnected = true}
                   : job_.prepared[rank_];
      }
      case commit::Phase::exchange:
        return commit::Exchanged{.unique_id = Bytes(rank_ == 0 ? kNcclIdBytes : 0)};
      case commit::Phase::hold:
        return commit::Held{};
      case commit::Phase::transfer:
        return job_.transferred[rank_];
      case commit::Phase::resume:
        resumed_ = announced_;
        return commit::RankStats{};
      default:
        return commit::Done{};
    }
  }

  const PlannedJob& job_;
  int rank_;
  const membership::Member& self_;
  Options options_;
  std::shared_ptr<World::Backend> world_;
  runtime::ProgressThread progress_;
  bool has_view_ = false;
  Version announced_ = 0;
  Version resumed_ = 0;
};

/// What the kernel has counted for the ranks of one process.
struct JoinBytes {
  std::int64_t sent = 0;
  std::int64_t received = 0;
  /// The most on a connection to rank 0, plus the most on one to the store.
  std::int64_t most_for_a_rank = 0;
};

JoinBytes count_join_bytes(std::uint16_t store_port) {
  JoinBytes bytes;
  std::int64_t from_store = 0;
  std::int64_t from_others = 0;
  for (const SocketBytes& socket : count_socket_bytes()) {
    bytes.sent += socket.sent;
    bytes.received += socket.received;
    std::int64_t& most = socket.peer_port == store_port ? from_store : from_others;
    most = std::max(most, socket.received);
  }
  bytes.most_for_a_rank = from_store + from_others;
  return bytes;
}

}  // namespace

Record measure_control(const Model& model, const TrainerSizes& trainer, const RolloutSizes& rollout,
                       int updates) {
  const PlannedJob job(model, trainer, rollout);
  const int processes = std::min(kMemberProcesses, job.size() / 2);
  const Barrier barrier(job.size());
  const std::span<JoinBytes> bytes = share<JoinBytes>(1 + processes);
  const std::span<double> times = share<double>(updates);

  const auto run_member = [&](int rank, const StoreAccess& access) {
    MemberWithoutWeights member(job, rank, access);
    barrier.wait();
    if (rank <= processes) {  // the first of each process
      bytes[rank] = count_join_bytes(access.port);
    }
    barrier.wait();
    for (int step = 0; step < updates; ++step) {
      const double before = rank == 0 ? cpu_seconds() : 0;
      member.update(step + 1);
      if (rank == 0) {
        times[step] = cpu_seconds() - before;
      }
    }
    barrier.wait();
  };
  run_processes(1 + processes, [&](int index, const StoreAccess& access) {
    if (index > 0) {
      // Ranks on other hosts would not take rank 0's core whenever it sends them a message.
      const sched_param none{};
      require(sched_setscheduler(0, SCHED_BATCH, &none) == 0, "the scheduler has SCHED_BATCH");
    }
    std::vector<std::jthread> threads;
    for (int rank = index; rank < (index == 0 ? 1 : job.size()); rank += processes) {
      threads.emplace_back(run_member, rank, access);
    }
  });

  std::size_t checksums = 0;
  for (const commit::Transferred& answer : job.transferred) {
    checksums += answer.checksums.packed.size() + answer.checksums.arrived.size();
  }
  const std::int64_t most =
      std::ranges::max(bytes.subspan(1), {}, &JoinBytes::most_for_a_rank).most_for_a_rank;
  require(most >= std::ssize(pack_view(job.view)), "the kernel has counted at least the view");
  return {{"ranks", job.size()},        {"most_received", most},
          {"root_sent", bytes[0].sent}, {"root_received", bytes[0].received},
          {"checksums", checksums},     {"cpu_seconds", std::vector(times.begin(), times.end())}};
}

}  // namespace weightcast::benchmark
