// The one key that a World keeps in the store. It says where trainer rank 0 listens.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "base/backoff.hpp"
#include "base/codec.hpp"
#include "control/secret.hpp"
#include "control/socket.hpp"
#include "weightcast/store.hpp"

namespace weightcast::membership {

/// How often rank 0 rewrites its record while it can seat processes.
inline constexpr std::chrono::milliseconds kRecordInterval{250};

/// The record is signed with the job's secret. All builds read it, so its form must not change.
struct LeaderRecord {
  std::uint64_t id = 0;
  /// The successive rank 0s of one job share a lineage, and a later one has a higher generation.
  std::uint64_t lineage = 0;
  std::uint64_t generation = 0;
  std::uint64_t rewrites = 0;  ///< grows while its writer is alive
  control::Address address = {};
  std::string host = {};

  /// Sets the lineage and the generation, given the record that is in the store.
  void succeed(const std::optional<LeaderRecord>& last);
  [[nodiscard]] bool replaces(const LeaderRecord& other) const {
    return lineage == other.lineage && generation > other.generation;
  }
};

auto fields(Is<LeaderRecord> auto& it) {
  return std::tie(it.id, it.lineage, it.generation, it.rewrites, it.address, it.host);
}

/// Where a TCPStore listens, also beneath PrefixStores. Other stores have no address.
[[nodiscard]] std::optional<control::Address> address_of(const Store& store);

/// Every call may block for as long as the store is frozen, and throws a Failure if it has failed.
class LeaderKey {
 public:
  struct Reading {
    Bytes value;                         ///< empty if the key is missing
    std::optional<LeaderRecord> record;  ///< if a holder of the job's secret wrote the value
    /// Set once it is clear that the name belongs to a job that this process cannot join.
    std::optional<std::string> obstacle = std::nullopt;

    /// Whether an earlier release wrote the value. Releases without a secret wrote only rank 0's
    /// id.
    [[nodiscard]] bool is_of_earlier_release() const {
      return value.size() == sizeof(std::uint64_t);
    }
  };

  LeaderKey(Store store, const std::string& name, control::Secret secret);

  [[nodiscard]] Reading read();
  /// Returns false, and writes nothing, if the key no longer has the value `expected`.
  bool write(const Bytes& expected, const LeaderRecord& record);
  void erase();
  /// Frees a descriptor here and in the store's host, until the next call.
  void close_sentinel() { sentinel_.reset(); }

 private:
  auto call(const auto& work);
  Bytes compare_set(const Bytes& expected, const Bytes& desired);
  [[nodiscard]] std::optional<std::string> find_obstacle(const Reading& reading);

  Store store_;
  /// A TCPStore's client takes one call at a time, and the program may be waiting in its own.
  Store client_;
  std::string key_;
  control::Secret secret_;
  /// An idle connection that shows when the store has gone. A call to such a store would make torch
  /// print a stack trace.
  std::optional<control::Socket> sentinel_;
  /// The first of an unbroken run of values that have no valid signature, and when it was read.
  std::optional<std::pair<Bytes, Clock::time_point>> foreign_;
};

}  // namespace weightcast::membership
