#include "transport/page_sender.hpp"

#include <gtest/gtest.h>

#include <tuple>
#include <vector>

#include "base/backoff.hpp"
#include "base/failure.hpp"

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

}  // namespace
}  // namespace weightcast::transport
