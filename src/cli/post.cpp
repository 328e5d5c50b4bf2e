#include "cli/post.hpp"

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

namespace weightcast::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// Polls until `poll` is done, which this returns, or it fails, or `patience` has run out.
bool await(Seconds& patience, const std::function<int(int& done)>& poll) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point last = start; patience > Seconds(0);) {
    int done = 0;
    if (const int result = poll(done); result != MPI_SUCCESS || done != 0) {
      return result == MPI_SUCCESS;
    }
    std::this_thread::sleep_for(
        std::min<Seconds>((last - start) / 8, std::chrono::milliseconds(2)));
    // A long gap means that this rank was itself frozen, which does not count against its peer.
    const Clock::time_point now = Clock::now();
    patience -= std::min<Seconds>(now - std::exchange(last, now), kBeat);
  }
  return false;
}

}  // namespace

void Post::send(int to, const Message& message) {
  Transfer& sent = sends_.emplace_back(Transfer{to, message.text});
  const int tag = (static_cast<int>(message.status) * 2) + (message.all_present ? 1 : 0);
  if (MPI_Issend(sent.text.data(), static_cast<int>(sent.text.size()), MPI_CHAR, to, tag, comm_,
                 &sent.request) != MPI_SUCCESS) {
    sends_.pop_back();
  }
}

std::set<int> Post::reap() {
  std::set<int> ranks;
  sends_.remove_if([&](Transfer& sent) {
    int done = 0;
    if (MPI_Test(&sent.request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0) {
      return true;
    }
    ranks.insert(sent.peer);
    return false;
  });
  return ranks;
}

void Post::flush(Seconds patience) {
  await(patience, [&](int& done) {
    done = reap().empty() ? 1 : 0;
    return MPI_SUCCESS;
  });
}

std::optional<Message> Post::receive(int from, Seconds& patience) {
  MPI_Status status{};
  if (!await(patience,
             [&](int& done) { return MPI_Iprobe(from, MPI_ANY_TAG, comm_, &done, &status); })) {
    return std::nullopt;
  }
  int length = 0;
  MPI_Get_count(&status, MPI_CHAR, &length);

  Transfer& arrival = receives_.emplace_back(Transfer{from, std::string(length, '\0')});
  const int started = MPI_Irecv(arrival.text.data(), length, MPI_CHAR, from, status.MPI_TAG, comm_,
                                &arrival.request);
  if (!await(patience, [&](int& done) {
        return started != MPI_SUCCESS ? started
                                      : MPI_Test(&arrival.request, &done, MPI_STATUS_IGNORE);
      })) {
    return std::nullopt;
  }
  Message message{static_cast<Status>(status.MPI_TAG / 2), std::move(arrival.text),
                  status.MPI_TAG % 2 == 1};
  receives_.pop_back();
  return message;
}

}  // namespace weightcast::cli
