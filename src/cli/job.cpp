// Ranks meet by reporting to rank 0, not in MPI's collectives: those spin a core, and cannot say
// which rank is missing.
#include "cli/job.hpp"

#include <sched.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <future>
#include <map>
#include <optional>
#include <ranges>
#include <thread>

#include "base/text.hpp"
#include "cli/output.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// A busy rank reports this often, so that slow is never taken for dead.
constexpr std::chrono::milliseconds kBeat(250);
/// Long enough for the launcher to end every rank once one has exited.
constexpr std::chrono::seconds kGrace(5);

enum class Status : char { done, busy, failed };

/// Every rank has this failure, and knows that the others have.
struct SharedFailure {
  std::string what;
};

/// The ranks that have each text, in order of the first of them.
using Groups = std::vector<std::pair<std::string, std::vector<int>>>;

Groups group_ranks(const std::map<int, std::string>& texts) {
  Groups groups;
  std::map<std::string_view, std::size_t> places;
  for (const auto& [rank, what] : texts) {
    const auto [place, is_new] = places.emplace(what, groups.size());
    if (is_new) {
      groups.push_back({what, {}});
    }
    groups[place->second].second.push_back(rank);
  }
  return groups;
}

/// Names the first setting on which `values`, each rank's joined by NULs, differ.
std::optional<std::string> find_disagreement(const std::vector<Setting>& settings,
                                             std::vector<std::string_view> values) {
  constexpr std::size_t kMostShown = 3;
  for (const Setting& setting : settings) {
    std::map<int, std::string> texts;
    for (int rank = 0; rank < std::ssize(values); ++rank) {
      texts[rank] = values[rank].substr(0, values[rank].find('\0'));
      values[rank].remove_prefix(std::min(texts[rank].size() + 1, values[rank].size()));
    }
    if (const Groups groups = group_ranks(texts); groups.size() > 1) {
      std::vector<std::string> sides;
      for (const auto& [value, ranks] : groups | std::views::take(kMostShown)) {
        sides.push_back(text(value, " on ", format_numbers("rank", ranks)));
      }
      return text("the ranks disagree on ", setting.flag, ": ", join(sides, "; "));
    }
  }
  return std::nullopt;
}

/// LibTorch appends a stack trace to what it throws.
std::string first_paragraph(const std::exception& error) {
  const std::string what = error.what();
  return what.substr(0, what.find("\nException raised from"));
}

}  // namespace

struct Job::Message {
  Status status = Status::done;
  std::string text = {};

  /// Done if all are, and failed only once none is busy, with the first failure's text.
  static Message combine(const std::vector<Message>& all) {
    std::map<int, std::string> failures;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      if (all[rank].status == Status::busy) {
        return {Status::busy};
      }
      if (all[rank].status == Status::failed) {
        failures[rank] = all[rank].text;
      }
    }
    if (failures.empty()) {
      return {};
    }
    const auto [what, ranks] = group_ranks(failures).front();
    const bool everywhere = ranks.size() == all.size();
    return {Status::failed, everywhere ? what : format_numbers("rank", ranks) + ": " + what};
  }
};

Job::Job() {
  // A peer that dies must not take this rank with it before it can say so.
  std::signal(SIGPIPE, SIG_IGN);
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);

  MPI_Comm host = MPI_COMM_NULL;
  int local_size = 1;
  MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_size(host, &local_size);
  cpu_set_t mine{};
  cpu_set_t all{};
  sched_getaffinity(0, sizeof mine, &mine);
  MPI_Allreduce(&mine, &all, sizeof all, MPI_BYTE, MPI_BOR, host);
  cores_ = std::max(1, std::min(CPU_COUNT(&mine), CPU_COUNT(&all) / local_size));
  MPI_Comm_free(&host);

  // Until here, MPI itself ends the job on an error.
  MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
}

int Job::run(const std::function<void(Job&)>& body) {
  Job job;
  const auto lose = [&](const RankError& error) {
    abandon(error.what(), job.rank_ == (error.rank() == 0 ? 1 : 0));
  };
  std::optional<std::string> failure;
  try {
    body(job);
    job.together([] {});
  } catch (const SharedFailure& shared) {
    failure = shared.what;
  } catch (const LostRankError& error) {
    lose(error);
  } catch (const TransportError& error) {
    lose(error);
  } catch (const std::exception& error) {
    failure = job.share_failure(first_paragraph(error));
  }
  // The launcher may end rank 0 as soon as another rank exits, and none does before this is out.
  if (failure && job.rank_ == 0) {
    print_error(*failure);
  }
  MPI_Comm_free(&job.comm_);
  MPI_Finalize();
  return failure ? EXIT_FAILURE : EXIT_SUCCESS;
}

void Job::together(const std::function<void()>& work) {
  std::future<void> running = std::async(std::launch::async, work);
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
    verdict = consult(mine, Message::combine);
  }
  if (verdict.status == Status::failed) {
    throw SharedFailure{verdict.text};
  }
}

void Job::require_same(const std::vector<Setting>& settings) {
  Message mine;
  for (const Setting& setting : settings) {
    mine.text += setting.value + '\0';
  }
  const Message verdict = consult(mine, [&](const std::vector<Message>& all) -> Message {
    if (Message earlier = Message::combine(all); earlier.status != Status::done) {
      return earlier;
    }
    std::vector<std::string_view> values(all.size());
    std::ranges::transform(all, values.begin(), &Message::text);
    const std::optional<std::string> disagreement = find_disagreement(settings, values);
    return disagreement ? Message{Status::failed, *disagreement} : Message{};
  });
  if (verdict.status == Status::failed) {
    throw SharedFailure{verdict.text};
  }
}

std::string Job::share_failure(const std::string& what) {
  own_failure_ = what;
  Message verdict{Status::busy};
  while (verdict.status == Status::busy) {
    verdict = consult({Status::failed, what}, Message::combine);
  }
  return verdict.text;
}

Job::Message Job::consult(const Message& mine, const Judge& judge) {
  const Seconds patience = timeout_ + kBeat;
  if (rank_ != 0) {
    send(0, mine);
    // Rank 0 may itself be waiting for a silent rank, and then knows better whom to blame.
    return receive(0, patience + kGrace);
  }
  const Clock::time_point start = Clock::now();
  std::vector<Message> all = {mine};
  for (int from = 1; from < size_; ++from) {
    all.push_back(receive(from, std::max<Seconds>(patience - (Clock::now() - start), kBeat)));
  }
  Message verdict = judge(all);
  for (int to = 1; to < size_; ++to) {
    send(to, verdict);
  }
  return verdict;
}

void Job::send(int to, const Message& message) const {
  MPI_Request request = MPI_REQUEST_NULL;
  const int started = MPI_Isend(message.text.data(), static_cast<int>(message.text.size()),
                                MPI_CHAR, to, static_cast<int>(message.status), comm_, &request);
  await(to, timeout_ + kBeat, [&](int& done) {
    return started != MPI_SUCCESS ? started : MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  });
}

Job::Message Job::receive(int from, Seconds patience) const {
  MPI_Status status{};
  await(from, patience,
        [&](int& done) { return MPI_Iprobe(from, MPI_ANY_TAG, comm_, &done, &status); });
  int length = 0;
  MPI_Get_count(&status, MPI_CHAR, &length);

  Message message{static_cast<Status>(status.MPI_TAG), std::string(length, '\0')};
  MPI_Request request = MPI_REQUEST_NULL;
  const int started =
      MPI_Irecv(message.text.data(), length, MPI_CHAR, from, status.MPI_TAG, comm_, &request);
  await(from, patience, [&](int& done) {
    return started != MPI_SUCCESS ? started : MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  });
  return message;
}

void Job::await(int peer, Seconds patience, const std::function<int(int&)>& poll) const {
  const Clock::time_point start = Clock::now();
  for (int done = 0;;) {
    const int result = poll(done);
    const Seconds waited = Clock::now() - start;
    if (result == MPI_SUCCESS && done != 0) {
      return;
    }
    if (!own_failure_.empty() && (result != MPI_SUCCESS || waited > patience)) {
      abandon(text("rank ", rank_, ": ", own_failure_), true);
    }
    if (result != MPI_SUCCESS) {
      abandon(text("rank ", peer, " was lost between updates"), rank_ <= 1);
    }
    if (waited > patience) {
      abandon(text("rank ", peer, " has been silent for ", timeout_.count(),
                   " s between updates; if it is only slow, raise --timeout"),
              rank_ <= 1);
    }
    std::this_thread::sleep_for(std::min<Seconds>(waited / 8, std::chrono::milliseconds(2)));
  }
}

void Job::abandon(const std::string& what, bool speak_first) {
  // Whoever should speak may be lost as well. If so, nobody exits, and the rest speak after all.
  if (!speak_first) {
    std::this_thread::sleep_for(kGrace);
  }
  print_error(what);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace weightcast::cli
