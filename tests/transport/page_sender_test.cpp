#include "transport/page_sender.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <tuple>
#include <vector>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "support/eventually.hpp"

namespace weightcast::transport {
namespace {

TEST(PageSender, APeerThatHasClosedIsAFailureAndRaisesNoSignal) {
  const control::Socket listener = control::Socket::listen({"127.0.0.1"});
  const control::Socket socket = control::Socket::reach(listener.local_address()).value();
  ASSERT_TRUE(listener.accept());  // and closes it
  const std::vector<std::byte> bytes(4096);
  PageSender pages;
  const auto send_until_refused = [&] {
    for (const auto end = Clock::now() + std::chrono::seconds(10); Clock::now() < end;) {
      std::ignore = pages.send(socket, bytes);
    }
  };
  EXPECT_THROW(send_until_refused(), RemoteFailure);
}

TEST(PageSender, DroppedBytesNeverArriveThoughAnotherDescriptorKeepsTheSocketOpen) {
  const control::Socket listener = control::Socket::listen({"127.0.0.1"});
  std::optional<control::Socket> socket = control::Socket::connect(listener.local_address());
  std::optional<control::Socket> peer;
  ASSERT_TRUE(test::eventually([&] { return (peer = listener.accept()).has_value(); }));
  std::vector<std::byte> bytes(64 << 20);
  PageSender pages;
  std::size_t sent = 0;
  ASSERT_TRUE(test::eventually([&] {
    const std::size_t count = pages.send(*socket, std::span(bytes).subspan(sent));
    sent += count;
    return count == 0 && sent > 0;  // the buffers of both ends are full
  }));
  const int inherited = dup(socket->descriptor());  // as by a forked child
  drop_unsent(*socket);
  socket.reset();

  std::size_t received = 0;
  const auto receive_until_reset = [&] {
    for (const auto end = Clock::now() + std::chrono::seconds(10); Clock::now() < end;) {
      received += peer->receive(bytes);
    }
  };
  EXPECT_THROW(receive_until_reset(), RemoteFailure);
  EXPECT_LT(received, sent);
  close(inherited);
}

}  // namespace
}  // namespace weightcast::transport
