// The MPI channel with ranks that live. Those that die are in tests/soak.
#include "mpi/channel.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "mpi/call.hpp"
#include "mpi/faults.hpp"
#include "support/eventually.hpp"
#include "support/ranks.hpp"

namespace weightcast::control {
namespace {

TEST(MpiChannel, MessagesOfAnyLengthArriveWholeAndInOrder) {
  constexpr std::size_t kFull = kMpiSegmentBytes;
  std::vector<Bytes> messages;
  for (const std::size_t length :
       {kFull, std::size_t{0}, kFull - 1, kFull + 1, 3 * kMpiWindow * kFull, std::size_t{1}}) {
    std::ranges::generate(messages.emplace_back(length),
                          [next = 0]() mutable { return static_cast<std::byte>(next++ % 251); });
  }
  const auto channel = mpi_channel(MPI_COMM_WORLD, 1);
  for (const Bytes& message : messages) {
    channel->send(std::array{0}, message);
  }
  std::vector<std::vector<Bytes>> received(test::rank() == 0 ? test::size() : 0);
  EXPECT_TRUE(test::eventually([&] {
    if (auto envelope = channel->receive()) {
      received.at(envelope->from).push_back(std::move(envelope->bytes));
    }
    return channel->flushed() &&
           std::ranges::all_of(received, [&](const auto& from) { return from == messages; });
  }));
  test::barrier();
}

TEST(MpiChannel, AMessageToAnEvictedRankIsNotAwaitedButArrives) {
  const Bytes message(std::size_t{1} << 20U, std::byte{7});  // too long to leave before its receive
  const auto channel = mpi_channel(MPI_COMM_WORLD, 0);
  if (test::rank() == 0) {
    channel->send(std::array{1, 2}, message);
    channel->stop_awaiting(1);
    EXPECT_FALSE(channel->flushed());
  }
  for (const int receiver : {2, 1}) {
    test::barrier();
    if (test::rank() == receiver) {
      std::optional<Envelope> envelope;
      EXPECT_TRUE(test::eventually([&] { return envelope || (envelope = channel->receive()); }));
      EXPECT_TRUE(envelope && envelope->bytes == message);
    } else if (test::rank() == 0) {
      EXPECT_TRUE(test::eventually([&] { return channel->flushed(); }));
    }
  }
  test::barrier();
}

TEST(MpiChannel, SigpipeIsLeftAloneInAJobThatADeathWouldEnd) {
  const auto before = std::signal(SIGPIPE, SIG_DFL);
  survive_broken_pipes();
  EXPECT_EQ(std::signal(SIGPIPE, before), SIG_DFL);
}

}  // namespace
}  // namespace weightcast::control
