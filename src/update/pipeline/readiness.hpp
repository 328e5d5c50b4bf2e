// What a transfer needs before it starts: its buffers, a connection, and each of its links. All of
// it comes before any weight is invalidated, so a failure here leaves the engines serving.
#pragma once

#include "update/job.hpp"
#include "update/pipeline/courier.hpp"

namespace weightcast::update {

/// Allocates the ring, unless the one that the rank has is large enough.
void reserve_ring(Job& job, const plan::Itinerary& itinerary);

/// Does the same for the ring and the kernels' tables, and tells the neighbours where the ring is.
/// The source's shards must have been found.
void reserve_buffers(Job& job, const plan::Itinerary& itinerary);

/// Maps the rings that the itinerary borrows from, whose owners have all reserved their buffers.
[[nodiscard]] std::unique_ptr<Loans> open_loans(Job& job, const plan::Itinerary& itinerary,
                                                protocol::Attempt attempt);

/// Begins to make the wire's connection, which polling establishes.
void open_connection(Job& job, const plan::Itinerary& itinerary, const Bytes& invitation);

/// The phase `connect`. It replaces the connection, and returns once the new one is established.
void reconnect(Job& job, const plan::Itinerary& itinerary, const protocol::Order& order,
               Courier& courier);

/// The phase `handshake`. It returns once a byte has passed over each of the itinerary's links.
void shake_hands(Job& job, const plan::Itinerary& itinerary, Courier& courier);

}  // namespace weightcast::update
