// The progress thread by itself, with stand-ins for the channel and the connection.
#include "runtime/progress_thread.hpp"

#include <gtest/gtest.h>

#include <atomic>

#include "base/failure.hpp"
#include "base/throws.hpp"
#include "support/no_more_threads.hpp"

namespace weightcast::test {
namespace {

struct SilentChannel : control::Channel {
  void send(std::span<const int> /*to*/, const Bytes& /*bytes*/) override {}
  std::optional<control::Envelope> receive() override { return std::nullopt; }
  bool flushed() override { return true; }
};

struct BrokenConnection : transport::Connection {
  explicit BrokenConnection(std::atomic<int>& count) : aborts(count) {}

  void post(transport::Round /*round*/) override {}
  std::size_t poll() override { throw Failure("the link is down"); }
  [[nodiscard]] bool established() const override { return false; }
  void abort(std::shared_ptr<void> /*lent*/) noexcept override { ++aborts; }

  std::atomic<int>& aborts;
};

TEST(ProgressThread, AbortsABrokenConnectionWhenNoThreadCanStart) {
  std::atomic<int> aborts = 0;
  runtime::Wire wire{std::make_unique<BrokenConnection>(aborts), nullptr};
  runtime::ProgressThread progress(std::make_unique<SilentChannel>(), {.timeout = Seconds(60)}, 1,
                                   {});
  const runtime::ProgressThread::Activity activity(progress, {});

  const NoMoreThreads limit;
  ASSERT_THROW(std::jthread([] {}), std::system_error);
  progress.drive(wire, commit::Phase::transfer);
  EXPECT_THAT([&] { progress.await([] { return false; }); }, throws<Failure>("the link is down"));
  EXPECT_EQ(aborts, 1);
}

}  // namespace
}  // namespace weightcast::test
