// Threads as the ranks of a World over a store.
#pragma once

#include <gmock/gmock.h>

#include <future>
#include <vector>

#include "base/throws.hpp"
#include "membership/rendezvous/leader_key.hpp"
#include "membership/rendezvous/store_world.hpp"
#include "support/eventually.hpp"
#include "support/footprint.hpp"

namespace weightcast::test {

using namespace std::chrono_literals;
using membership::LeaderKey;
using membership::LeaderRecord;
using membership::Seat;
using Joined = std::shared_ptr<World::Backend>;

inline constexpr const char* kSecret = "the secret of the tests";
inline constexpr const char* kKey = "weightcast/notice/0";

inline Seat trainer(int rank, int size, int engines) { return {std::nullopt, rank, size, engines}; }
inline Seat engine(int number, int rank = 0, int size = 1) { return {number, rank, size}; }

inline StoreOptions within(Seconds timeout) { return {.join_timeout = timeout, .secret = kSecret}; }
inline StoreOptions patient() { return within(20s); }
inline StoreOptions elastic(Seconds timeout = 20s) {
  return {.elastic = true, .join_timeout = timeout, .secret = kSecret};
}

inline Joined join(const Store& store, const Seat& seat, const StoreOptions& options = patient(),
                   const std::string& host = "host") {
  return membership::store_backend(store, {.host = host, .seat = seat}, options);
}

inline std::future<Joined> start(const Store& store, const Seat& seat,
                                 const StoreOptions& options = patient(),
                                 const std::string& host = "host") {
  return std::async(std::launch::async, [=] { return join(store, seat, options, host); });
}

inline std::vector<std::future<Joined>> start_all(const Store& store,
                                                  const std::vector<Seat>& seats,
                                                  const StoreOptions& options = patient()) {
  std::vector<std::future<Joined>> started;
  started.reserve(seats.size());
  for (const Seat& seat : seats) {
    started.push_back(start(store, seat, options));
  }
  return started;
}

inline std::vector<Joined> join_all(const Store& store, const std::vector<Seat>& seats,
                                    const StoreOptions& options = patient()) {
  std::vector<Joined> members;
  for (std::future<Joined>& member : start_all(store, seats, options)) {
    members.push_back(member.get());
  }
  return members;
}

inline LeaderKey key_in(const Store& store) {
  return {store, "weightcast", control::Secret(kSecret)};
}

/// Waits until trainer rank 0 has said where it listens.
inline LeaderRecord await_record(const Store& store) {
  std::optional<LeaderRecord> record;
  EXPECT_TRUE(eventually([&] { return (record = key_in(store).read().record).has_value(); }));
  return record.value_or(LeaderRecord());
}

inline void put_record(const Store& store, const LeaderRecord& record) {
  LeaderKey key = key_in(store);
  EXPECT_TRUE(key.write(key.read().value, record));
}

inline control::Envelope next_message(control::Channel& channel) {
  std::optional<control::Envelope> envelope;
  EXPECT_TRUE(eventually([&] { return (envelope = channel.receive()).has_value(); }));
  return envelope.value_or(control::Envelope{-1, {}});
}

/// Whether this process comes back to at most as many threads and descriptors as it had.
inline bool returns_to(const Footprint& before) {
  return eventually([&] {
    const Footprint now = Footprint::now();
    return now.threads <= before.threads && now.descriptors <= before.descriptors;
  });
}

}  // namespace weightcast::test
