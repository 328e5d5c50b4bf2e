// Ranks meet by reporting to rank 0, not in MPI's collectives: those spin a core, and cannot say
// which rank is missing.
#include "cli/job.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <future>
#include <iterator>
#include <map>
#include <optional>
#include <ranges>
#include <thread>

#include "base/text.hpp"
#include "cli/groups.hpp"
#include "cli/output.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

/// Long enough for the launcher to end every rank once one has exited.
constexpr std::chrono::seconds kGrace(5);
/// Last words are short, so only a lost peer can hold them up.
constexpr std::chrono::seconds kLastWords(1);

/// Every rank has this failure, and knows that the others have.
struct SharedFailure {
  std::string what;
};

/// Names the first setting on which `values`, each rank's joined by NULs, differ.
std::optional<std::string> find_disagreement(const std::vector<Setting>& settings,
                                             std::vector<std::string_view> values) {
  for (const Setting& setting : settings) {
    TextsByRank texts;
    for (int rank = 0; rank < std::ssize(values); ++rank) {
      texts[rank] = values[rank].substr(0, values[rank].find('\0'));
      values[rank].remove_prefix(std::min(texts[rank].size() + 1, values[rank].size()));
    }
    if (const std::optional<std::string> sides = describe_differences(texts)) {
      return text("the ranks disagree on ", setting.flag, ": ", *sides);
    }
  }
  return std::nullopt;
}

/// LibTorch appends a stack trace to what it throws.
std::string first_paragraph(const std::exception& error) {
  const std::string what = error.what();
  return what.substr(0, what.find("\nException raised from"));
}

/// Done if all are, and failed only once none is busy, with the first failure's text.
Message combine(const std::map<int, Message>& all) {
  TextsByRank failures;
  for (const auto& [rank, message] : all) {
    if (message.status == Status::busy) {
      return {Status::busy};
    }
    if (message.status == Status::failed) {
      failures[rank] = message.text;
    }
  }
  if (failures.empty()) {
    return {};
  }
  const auto [what, ranks] = group_ranks(failures).front();
  const bool everywhere = ranks.size() == all.size();
  return {Status::failed, everywhere ? what : format_numbers("rank", ranks) + ": " + what};
}

}  // namespace

Job::Job(Seconds timeout) : timeout_(timeout) {
  // A peer that dies must not take this rank with it before it can say so.
  std::signal(SIGPIPE, SIG_IGN);
  {
    // Ranks may start far apart, however short the timeout.
    const Watchdog guard(std::max(timeout, Options().timeout), [] {
      abandon("some rank did not start MPI; if it is only slow, raise --timeout", true);
    });
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  }
  survey();
}

void Job::survey() {
  const Watchdog surveying = guard("starting");
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_rank(comm, &rank_);
  MPI_Comm_size(comm, &size_);
  workers_ = size_;

  std::array<char, MPI_MAX_PROCESSOR_NAME> own_host{};
  int length = 0;
  MPI_Get_processor_name(own_host.data(), &length);
  hosts_.resize(own_host.size() * size_);
  MPI_Allgather(own_host.data(), own_host.size(), MPI_CHAR, hosts_.data(), own_host.size(),
                MPI_CHAR, comm);

  MPI_Comm host = MPI_COMM_NULL;
  int local_size = 1;
  MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_size(host, &local_size);
  cpu_set_t mine{};
  cpu_set_t all{};
  sched_getaffinity(0, sizeof mine, &mine);
  MPI_Allreduce(&mine, &all, sizeof all, MPI_BYTE, MPI_BOR, host);
  cores_ = std::max(1, std::min(CPU_COUNT(&mine), CPU_COUNT(&all) / local_size));
  MPI_Comm_free(&host);

  // Until here, MPI itself ends the job on an error.
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  post_.emplace(comm);
}

int Job::run(Seconds timeout, const std::function<void(Job&)>& body) {
  Job job(timeout);
  const auto lose = [&](const RankError& error) {
    abandon(error.what(), job.rank_ == (error.rank() == 0 ? 1 : 0));
  };
  std::optional<std::string> failure;
  try {
    body(job);
  } catch (const SharedFailure& shared) {
    failure = shared.what;
  } catch (const DroppedError& error) {
    // The job's status is that of the ranks that go on.
    print_note(text(job.name(job.rank_), " stops here: ", error.what()));
    std::_Exit(EXIT_SUCCESS);
  } catch (const LostRankError& error) {
    lose(error);
  } catch (const TransportError& error) {
    lose(error);
  } catch (const OutOfMemoryError& error) {
    lose(error);
  } catch (const InternalError& error) {
    lose(error);
  } catch (const std::exception& error) {
    failure = job.share_failure(first_paragraph(error));
  }
  // The launcher may end rank 0 as soon as another rank exits, and none does before this is out.
  if (failure && job.rank_ == 0) {
    print_error(*failure);
  }
  const int status = failure ? EXIT_FAILURE : EXIT_SUCCESS;
  job.finalize(status);
  return status;
}

bool Job::outlives_a_rank() {
  const char* const tolerant = std::getenv("OMPI_MCA_mpi_ft_enable");  // set by --with-ft ulfm
  return tolerant != nullptr && std::string_view(tolerant) == "1";
}

std::string Job::host(int rank) const {
  return &hosts_.at(std::size_t{MPI_MAX_PROCESSOR_NAME} * rank);
}

std::string Job::name(int rank) const { return text("rank ", rank, " on ", host(rank)); }

void Job::together(const std::function<void()>& work) {
  std::future<void> running;
  if (rank_ < workers_) {
    running = std::async(std::launch::async, work);
  }
  Message mine{Status::busy};
  Message verdict{Status::busy};
  while (verdict.status == Status::busy) {
    if (running.valid() && running.wait_for(kBeat) == std::future_status::ready) {
      try {
        running.get();
        mine = {Status::done};
      } catch (const std::exception& error) {
        mine = {Status::failed, first_paragraph(error)};
      }
    }
    verdict = consult(mine, combine);
  }
  if (verdict.status == Status::dropped) {
    throw DroppedError(rank_, verdict.text);
  }
  if (verdict.status == Status::failed) {
    throw SharedFailure{verdict.text};
  }
}

std::vector<std::string> Job::gather(const std::string& mine) {
  std::vector<std::string> texts;
  const Message verdict = consult({Status::done, mine}, [&](const Messages& all) {
    std::ranges::transform(std::views::values(all), std::back_inserter(texts), &Message::text);
    return combine(all);
  });
  if (verdict.status == Status::failed) {
    throw SharedFailure{verdict.text};
  }
  return texts;
}

void Job::require_same(const std::vector<Setting>& settings) {
  Message mine;
  for (const Setting& setting : settings) {
    mine.text += setting.value + '\0';
  }
  const Message verdict = consult(mine, [&](const Messages& all) -> Message {
    if (Message earlier = combine(all); earlier.status != Status::done) {
      return earlier;
    }
    std::vector<std::string_view> values(all.size());
    std::ranges::transform(std::views::values(all), values.begin(), &Message::text);
    const std::optional<std::string> disagreement = find_disagreement(settings, values);
    return disagreement ? Message{Status::failed, *disagreement} : Message{};
  });
  if (verdict.status == Status::failed) {
    throw SharedFailure{verdict.text};
  }
}

void Job::go_on_without(const std::vector<int>& ranks) {
  absent_.insert(ranks.begin(), ranks.end());
  all_present_ = absent_.empty();
}

Watchdog Job::guard(const std::string& doing) const {
  return {timeout_ + kGrace, [doing] {
            abandon(text("some rank fell silent while ", doing,
                         "; if it is only slow, raise --timeout"),
                    true);
          }};
}

Seconds Job::patience_with_leader() const { return timeout_ + kBeat + kGrace; }

std::string Job::share_failure(const std::string& what) {
  own_failure_ = what;
  Message verdict{Status::busy};
  while (verdict.status == Status::busy) {
    verdict = consult({Status::failed, what}, combine);
  }
  if (verdict.status != Status::failed) {
    abandon(text("rank ", rank_, ": ", what), true);  // nobody was listening to this rank
  }
  return verdict.text;
}

Message Job::consult(const Message& mine, const Judge& judge) {
  if (rank_ == 0) {
    Message verdict = judge(collect(mine));
    announce(verdict);
    return verdict;
  }
  if (rank_ < workers_) {
    post_->reap();
    post_->send(0, mine);
  }
  Seconds patience = patience_with_leader();
  const std::optional<Message> verdict = post_->receive(0, patience);
  if (!verdict) {
    abandon(explain_loss(0, patience), rank_ == 1);
  }
  if (verdict->status == Status::lost) {
    abandon(verdict->text, false);
  }
  all_present_ = verdict->all_present;
  return *verdict;
}

Job::Messages Job::collect(const Message& mine) {
  Messages all = {{0, mine}};
  Seconds patience = timeout_ + kBeat;
  for (int from = 1; from < workers_; ++from) {
    if (absent_.contains(from)) {
      continue;
    }
    patience = std::max<Seconds>(patience, kLastWords);
    if (std::optional<Message> message = post_->receive(from, patience)) {
      all[from] = std::move(*message);
      continue;
    }
    const std::string reason = explain_loss(from, patience);
    const std::vector<int> spared = triage_ ? triage_(from, reason) : std::vector<int>();
    if (spared.empty()) {
      announce({Status::lost, reason});
      post_->flush(kLastWords);
      abandon(reason, true);
    }
    for (const int rank : spared) {
      post_->send(rank, {Status::dropped, "its engine was dropped, because " + reason});
      all.erase(rank);
    }
    go_on_without(spared);
  }
  return all;
}

void Job::announce(Message verdict) {
  verdict.all_present = all_present_;
  const std::set<int> laggards = post_->reap();
  for (int to = 1; to < size_; ++to) {
    // Messages that pile up for a frozen onlooker would in the end block all others.
    const bool can_wait = verdict.status == Status::busy && to >= workers_ && laggards.contains(to);
    if (!absent_.contains(to) && !can_wait) {
      post_->send(to, verdict);
    }
  }
}

std::string Job::explain_loss(int rank, Seconds patience_left) const {
  if (!own_failure_.empty()) {
    return text("rank ", rank_, ": ", own_failure_);
  }
  return patience_left > Seconds(0)
             ? text(name(rank), " died between updates")
             : text(name(rank), " has been silent for ", timeout_.count(),
                    " s between updates; if it is only slow, raise --timeout");
}

void Job::abandon(const std::string& what, bool speak_first) {
  // Whoever should speak may be lost as well. If so, nobody exits, and the rest speak after all.
  if (!speak_first && !outlives_a_rank()) {
    std::this_thread::sleep_for(kGrace);
  }
  print_error(what);
  std::_Exit(EXIT_FAILURE);
}

void Job::finalize(int status) {
  if (!all_present_) {
    post_->flush(kLastWords);
    std::_Exit(status);
  }
  // All is done and said, so a rank that is lost now changes nothing.
  const Watchdog finalizing(timeout_ + kGrace, [status] { std::_Exit(status); });
  post_->flush(timeout_);
  MPI_Finalize();
}

}  // namespace weightcast::cli
