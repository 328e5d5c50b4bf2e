#include "control/tcp_handshake.hpp"

#include <array>
#include <asio/read.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/write.hpp>

#include "base/failure.hpp"
#include "control/tcp_endpoint.hpp"

namespace weightcast::control {
namespace {

using asio::use_awaitable;

Bytes transcript_of(std::uint64_t listener_id, const Tag& client, const Tag& server) {
  Bytes bytes = encode(listener_id);
  bytes.insert(bytes.end(), client.begin(), client.end());
  bytes.insert(bytes.end(), server.begin(), server.end());
  return bytes;
}

}  // namespace

asio::awaitable<void> shake_hands_as_server(asio::ip::tcp::socket& socket, const Secret& secret,
                                            std::uint64_t listener_id) {
  for (std::string_view expected = kGreeting; !expected.empty();) {
    std::string heard(expected.size(), '\0');
    heard.resize(co_await socket.async_read_some(asio::buffer(heard), use_awaitable));
    if (!expected.starts_with(heard)) {
      throw Failure("it does not speak weightcast's control protocol");
    }
    expected.remove_prefix(heard.size());
  }
  Tag theirs{};
  co_await asio::async_read(socket, asio::buffer(theirs), use_awaitable);
  std::array<Tag, 2> reply{};
  reply[0] = random_tag();
  const Bytes transcript = transcript_of(listener_id, theirs, reply[0]);
  reply[1] = secret.sign("server", transcript);
  co_await asio::async_write(socket, asio::buffer(reply), use_awaitable);
  co_await asio::async_read(socket, asio::buffer(theirs), use_awaitable);
  if (!secret.verify("client", transcript, theirs)) {
    throw Failure("it does not have the job's secret");
  }
}

asio::awaitable<void> shake_hands_as_client(asio::ip::tcp::socket& socket, const Secret& secret,
                                            std::uint64_t listener_id) {
  const Tag nonce = random_tag();
  co_await asio::async_write(socket, asio::buffer(kGreeting), use_awaitable);
  co_await asio::async_write(socket, asio::buffer(nonce), use_awaitable);
  std::array<Tag, 2> reply{};
  co_await asio::async_read(socket, asio::buffer(reply), use_awaitable);
  const Bytes transcript = transcript_of(listener_id, nonce, reply[0]);
  if (!secret.verify("server", transcript, reply[1])) {
    throw Failure("another program listens there");
  }
  const Tag proof = secret.sign("client", transcript);
  co_await asio::async_write(socket, asio::buffer(proof), use_awaitable);
}

}  // namespace weightcast::control
