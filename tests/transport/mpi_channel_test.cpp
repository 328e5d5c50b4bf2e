// The MPI channel with ranks that live. Those that die are in tests/soak.
#include "control/mpi_channel.hpp"

#include <gtest/gtest.h>

#include <csignal>

#include "control/mpi_faults.hpp"
#include "support/eventually.hpp"
#include "support/ranks.hpp"

namespace weightcast::control {
namespace {

TEST(MpiChannel, AMessageToARankThatIsWrittenOffIsNotAwaitedButArrives) {
  const Bytes message(std::size_t{1} << 20U, std::byte{7});  // too long to leave before its receive
  const auto channel = mpi_channel(MPI_COMM_WORLD, 0);
  if (test::rank() == 0) {
    channel->send(1, message);
    channel->send(2, message);
    channel->write_off(1);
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
