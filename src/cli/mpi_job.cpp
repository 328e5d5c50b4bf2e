#include "cli/mpi_job.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "base/text.hpp"
#include "cli/output.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::cli {
namespace {

/// Long enough for the launcher to end every rank once one has exited.
constexpr std::chrono::seconds kGrace(5);

/// Every rank throws this in the same call. The message is complete on rank 0.
struct SharedFailure {
  std::string what;
};

/// Ends the process without MPI_Finalize, which would wait for a dead or frozen rank. The others
/// leave it to the reporter to print, unless they outlive it or it is lost too.
[[noreturn]] void exit_with_error(const std::string& what, bool is_reporter) {
  if (!is_reporter && !MpiJob::is_fault_tolerant()) {
    std::this_thread::sleep_for(kGrace);
  }
  print_error(what);
  std::_Exit(EXIT_FAILURE);
}

/// MPI's collectives have no deadline. This runs `on_timeout` unless it is destroyed in time.
std::jthread start_watchdog(Seconds timeout, std::function<void()> on_timeout) {
  return std::jthread([timeout, on_timeout = std::move(on_timeout)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    if (!stopped.wait_for(lock, stop, timeout + kGrace, [&] { return stop.stop_requested(); })) {
      on_timeout();
    }
  });
}

std::jthread watch_collectives(Seconds timeout, const std::string& doing) {
  return start_watchdog(timeout, [doing] {
    exit_with_error(
        text("some rank fell silent while ", doing, "; if it is only slow, raise --timeout"), true);
  });
}

template <typename... Errors>
bool is_any_of(const std::exception& error) {
  return (... || (dynamic_cast<const Errors*>(&error) != nullptr));
}

/// LibTorch appends a stack trace to what it throws.
std::string without_stack_trace(const std::exception& error) {
  const std::string what = error.what();
  return what.substr(0, what.find("\nException raised from"));
}

/// The first failure, with the ranks that met it unless all did. A rank that met none has no text.
std::string describe_failure(const TextsByRank& failures) {
  for (const auto& [what, ranks] : group_ranks(failures)) {
    if (!what.empty()) {
      return ranks.size() == failures.size() ? what : format_numbers("rank", ranks) + ": " + what;
    }
  }
  return "a rank failed, and was lost before it could say why";
}

}  // namespace

MpiJob::MpiJob(Options options) : options_(std::move(options)) {
  // A peer that dies must not take this rank with it before it can say so.
  std::signal(SIGPIPE, SIG_IGN);
  // Ranks may start far apart, however short the timeout.
  std::jthread watchdog =
      watch_collectives(std::max(options_.timeout, Options().timeout), "starting MPI");
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);

  watchdog = watch_collectives(options_.timeout, "starting");
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &workers_);
  // The ranks need one timeout even to find out that their flags differ.
  MPI_Bcast(&options_.timeout, sizeof(Seconds), MPI_BYTE, 0, MPI_COMM_WORLD);
  // They wait for one another's loading before they join, so joining is quick.
  options_.join_timeout = options_.timeout;

  std::vector<std::array<char, MPI_MAX_PROCESSOR_NAME>> names(workers_);
  int length = 0;
  MPI_Get_processor_name(names[rank_].data(), &length);
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, names.data(), MPI_MAX_PROCESSOR_NAME, MPI_CHAR,
                MPI_COMM_WORLD);
  for (const auto& name : names) {
    hosts_.emplace_back(name.data());
  }

  MPI_Comm host = MPI_COMM_NULL;
  int local_size = 1;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_size(host, &local_size);
  cpu_set_t mine{};
  cpu_set_t all{};
  sched_getaffinity(0, sizeof mine, &mine);
  MPI_Allreduce(&mine, &all, sizeof all, MPI_BYTE, MPI_BOR, host);
  cores_ = std::max(1, std::min(CPU_COUNT(&mine), CPU_COUNT(&all) / local_size));
  MPI_Comm_free(&host);

  // Until here, MPI itself ends the job on an error.
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  world_ = mpi_world(MPI_COMM_WORLD);
  options_.on_wait = [this] {
    if (std::chrono::steady_clock::now() - receiving_since_ > options_.timeout + kGrace) {
      stop_receiving_.request_stop();
    }
  };
}

int MpiJob::run(const Options& options, const std::function<void(MpiJob&)>& body) {
  MpiJob job(options);
  std::optional<std::string> failure;
  try {
    job.group_.emplace(job.world(), job.options_);
    failure = job.run_body(body);
  } catch (const RankError& error) {
    if (options.min_engines && is_any_of<DroppedError>(error)) {
      print_note(text(job.name(job.rank_), " stops here: ", error.what()));
      std::_Exit(EXIT_SUCCESS);  // the job's status is that of the ranks that go on
    }
    exit_with_error(error.what(), job.rank_ == (error.rank() == 0 ? 1 : 0));
  } catch (const Error& error) {
    exit_with_error(error.what(), job.rank_ == 0);  // the ranks could not form a Group
  }
  // The launcher may end rank 0 as soon as another rank exits, so it prints before MPI_Finalize.
  if (failure && job.rank_ == 0) {
    print_error(*failure);
  }
  const int status = failure ? EXIT_FAILURE : EXIT_SUCCESS;
  job.group_.reset();
  if (job.has_lost_ranks_) {
    std::_Exit(status);
  }
  // The work is done, so a rank that is lost now does not change the status.
  const std::jthread watchdog = start_watchdog(options.timeout, [status] { std::_Exit(status); });
  MPI_Finalize();
  return status;
}

std::optional<std::string> MpiJob::run_body(const std::function<void(MpiJob&)>& body) {
  try {
    try {
      body(*this);
    } catch (const std::exception& error) {
      if (is_any_of<LostRankError, TransportError, OutOfMemoryError, InternalError>(error)) {
        throw;  // the ranks may be unable to meet again
      }
      // The other ranks have the same error, or else they are in their next gather.
      together([&] { throw Error(error.what()); });
      exit_with_error(text("rank ", rank_, ": ", without_stack_trace(error)), true);
    }
  } catch (const SharedFailure& failure) {
    return failure.what;
  }
  return std::nullopt;
}

bool MpiJob::is_fault_tolerant() {
  const char* const tolerant = std::getenv("OMPI_MCA_mpi_ft_enable");  // set by --with-ft ulfm
  return tolerant != nullptr && std::string_view(tolerant) == "1";
}

std::string MpiJob::name(int rank) const { return text("rank ", rank, " on ", hosts_.at(rank)); }

Group::Gathered MpiJob::gather_from_survivors(const std::function<std::string()>& work) {
  const auto gather_once = [&](const std::function<std::string()>& step) {
    Group::Gathered gathered = group_.value().gather(step, workers_);
    has_lost_ranks_ |= !gathered.lost.empty();
    return gathered;
  };
  std::string own_failure;
  try {
    return gather_once([&] {
      try {
        return work();
      } catch (const std::exception& error) {
        own_failure = without_stack_trace(error);
        throw;
      }
    });
  } catch (const HookError&) {
    // That error names only one rank, and the message should name all that failed alike.
    throw SharedFailure{describe_failure(gather_once([&] { return own_failure; }).texts)};
  }
}

TextsByRank MpiJob::gather(const std::function<std::string()>& work) {
  Group::Gathered gathered = gather_from_survivors(work);
  if (!gathered.lost.empty()) {
    throw LostRankError(gathered.lost.begin()->first, gathered.lost.begin()->second);
  }
  return std::move(gathered.texts);
}

void MpiJob::together(const std::function<void()>& work) {
  gather([&] {
    work();
    return std::string();
  });
}

void MpiJob::on_rank_0(const std::function<void()>& work) {
  const int workers = std::exchange(workers_, 1);
  together(work);
  workers_ = workers;
}

void MpiJob::require_same(const std::vector<Setting>& settings) {
  TextsByRank remaining = gather([&] {
    std::string values;
    for (const Setting& setting : settings) {
      values += setting.value + '\0';
    }
    return values;
  });
  on_rank_0([&] {
    for (const Setting& setting : settings) {
      TextsByRank values;
      for (auto& [rank, rest] : remaining) {
        values[rank] = rest.substr(0, rest.find('\0'));
        rest.erase(0, values[rank].size() + 1);
      }
      if (const std::optional<std::string> differences = describe_differences(values)) {
        throw UsageError(text("the ranks disagree on ", setting.flag, ": ", *differences));
      }
    }
  });
}

void MpiJob::drop(const DroppedEngine& engine) {
  has_lost_ranks_ = true;
  if (rank_ == 0) {
    group_.value().drop(engine.ranks, engine.reason);
  }
}

Report MpiJob::receive(Broadcaster& broadcaster, int trainer) {
  stop_receiving_ = {};
  receiving_since_ = std::chrono::steady_clock::now();
  if (const std::optional<Report> report = broadcaster.receive(stop_receiving_.get_token())) {
    return *report;
  }
  const char* const fate = stop_receiving_.stop_requested() ? " fell silent" : " has gone";
  throw LostRankError(trainer, text(name(trainer), fate, " between updates"));
}

std::optional<World> MpiJob::pair_up(std::optional<std::pair<int, int>> ends) const {
  const std::jthread watchdog = watch_collectives(
      options_.timeout, ends ? text(name(ends->first), " was pairing with ", name(ends->second))
                             : "others were pairing");
  MPI_Comm pair = MPI_COMM_NULL;
  if (MPI_Comm_split(MPI_COMM_WORLD, ends ? ends->first : MPI_UNDEFINED,
                     ends && ends->second == rank_ ? 1 : 0, &pair) != MPI_SUCCESS) {
    throw TransportError(rank_, text(name(rank_), " could not reach the others"));
  }
  if (!ends) {
    return std::nullopt;
  }
  World world = mpi_world(pair);
  MPI_Comm_free(&pair);
  return world;
}

}  // namespace weightcast::cli
