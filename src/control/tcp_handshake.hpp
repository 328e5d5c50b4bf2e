// The handshake by which both ends of a TcpEndpoint's connection prove that they hold the job's
// secret. `control/tcp_endpoint.hpp` describes its format.
#pragma once

#include <asio/awaitable.hpp>
#include <asio/ip/tcp.hpp>
#include <cstdint>

#include "control/secret.hpp"

namespace weightcast::control {

/// Each throws a Failure if the peer does not prove itself, and std::system_error if the connection
/// ends. Neither has a deadline, so the caller closes the socket of a peer that is too slow.
asio::awaitable<void> shake_hands_as_server(asio::ip::tcp::socket& socket, const Secret& secret,
                                            std::uint64_t listener_id);
asio::awaitable<void> shake_hands_as_client(asio::ip::tcp::socket& socket, const Secret& secret,
                                            std::uint64_t listener_id);

}  // namespace weightcast::control
