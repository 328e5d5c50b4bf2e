// Threads as the ranks of a World over a store.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <future>
#include <vector>

#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "world/store_world.hpp"

namespace weightcast::world {

using namespace std::chrono_literals;
using Member = std::shared_ptr<World::Backend>;
using test::eventually;
using test::throws;

inline Seat trainer(int rank, int size, int engines) { return {std::nullopt, rank, size, engines}; }
inline Seat engine(int number, int rank = 0, int size = 1) { return {number, rank, size}; }

inline StoreOptions patient() { return {.join_timeout = 20s}; }
inline StoreOptions elastic() { return {.elastic = true, .join_timeout = 20s}; }

inline std::future<Member> start(const Store& store, const Seat& seat,
                                 const StoreOptions& options = patient(),
                                 const std::string& host = "host") {
  return std::async(std::launch::async, store_backend, store, seat, options, host);
}

inline std::vector<std::future<Member>> start_all(const Store& store,
                                                  const std::vector<Seat>& seats,
                                                  const StoreOptions& options = patient()) {
  std::vector<std::future<Member>> started;
  started.reserve(seats.size());
  for (const Seat& seat : seats) {
    started.push_back(start(store, seat, options));
  }
  return started;
}

inline std::vector<Member> join_all(const Store& store, const std::vector<Seat>& seats,
                                    const StoreOptions& options = patient()) {
  std::vector<Member> members;
  for (std::future<Member>& member : start_all(store, seats, options)) {
    members.push_back(member.get());
  }
  return members;
}

inline control::Envelope next_message(control::Channel& channel) {
  std::optional<control::Envelope> envelope;
  EXPECT_TRUE(eventually([&] { return (envelope = channel.receive()).has_value(); }));
  return envelope.value_or(control::Envelope{-1, {}});
}

/// This process's threads and descriptors.
inline std::pair<std::ptrdiff_t, std::ptrdiff_t> resources() {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  return {count("/proc/self/task"), count("/proc/self/fd")};
}

}  // namespace weightcast::world
