#include "membership/rendezvous/leader_key.hpp"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/failure.hpp"
#include "transport/c10d_error.hpp"

namespace weightcast::membership {

namespace {

Failure store_failure(const std::string& reason) {
  return Failure(
      text("the store failed: ", reason, "\nCheck that the process which hosts it is alive."));
}

bool has_ended(const control::Socket& socket) {
  try {
    std::byte unused{};
    std::ignore = socket.receive({&unused, 1});
    return false;
  } catch (const Failure&) {
    return true;
  }
}

}  // namespace

void LeaderRecord::succeed(const std::optional<LeaderRecord>& last) {
  // `last` may be an old record that an attacker has replayed. Taking the generation from the clock
  // keeps this record above any other that could be replayed.
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  lineage = last ? last->lineage : id;
  generation =
      std::max<std::uint64_t>(last ? last->generation + 1 : 0, now / std::chrono::microseconds(1));
}

std::optional<control::Address> address_of(const Store& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const Store base = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(base.get());
  return tcp != nullptr ? std::optional(control::Address{tcp->getHost(), tcp->getPort()})
                        : std::nullopt;
}

// All releases use this key, so that each notices another. Signatures cover the key's name, so a
// record that is copied from another job's key is not valid.
LeaderKey::LeaderKey(Store store, const std::string& name, control::Secret secret)
    : store_(std::move(store)), key_(name + "/notice/0"), secret_(std::move(secret)) {}

auto LeaderKey::call(const auto& work) {
  const std::optional<control::Address> address = address_of(store_);
  if (address) {
    if (!sentinel_) {
      sentinel_ = control::Socket::reach(*address);
    }
    if (!sentinel_ || has_ended(*sentinel_)) {
      sentinel_.reset();
      throw store_failure(text("nothing answers at ", address->text()));
    }
  }
  try {
    if (!client_) {
      client_ = address ? store_->clone() : store_;
    }
    return work();
  } catch (const std::exception& error) {
    client_.reset();  // a client whose connection has broken stays broken
    throw store_failure(transport::reason_for(error));
  }
}

Bytes LeaderKey::compare_set(const Bytes& expected, const Bytes& desired) {
  const auto to_value = [](const Bytes& bytes) {
    const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
    return std::vector(first, first + bytes.size());
  };
  const auto value =
      call([&] { return client_->compareSet(key_, to_value(expected), to_value(desired)); });
  const auto bytes = std::as_bytes(std::span(value));
  return {bytes.begin(), bytes.end()};
}

LeaderKey::Reading LeaderKey::read() {
  // `get` would wait for a missing key. This call changes nothing, and returns `guess` if the key
  // is missing.
  const Bytes guess = encode(control::random_id());
  Reading reading{compare_set(guess, guess), std::nullopt};
  if (reading.value == guess) {
    reading.value.clear();
  }
  const std::span value(reading.value);
  if (value.size() > sizeof(control::Tag)) {
    const auto content = value.subspan(sizeof(control::Tag));
    if (secret_.verify("leader " + key_, content, value.first(sizeof(control::Tag)))) {
      reading.record = decode<LeaderRecord>(content);
    }
  }
  reading.obstacle = find_obstacle(reading);
  return reading;
}

/// Only values that stay invalid and keep changing are another job's. A dead job's value never
/// changes, and this job's rank 0 soon restores a value that was overwritten.
std::optional<std::string> LeaderKey::find_obstacle(const Reading& reading) {
  if (reading.record || reading.value.empty()) {
    foreign_.reset();
    return std::nullopt;
  }
  foreign_ = foreign_.value_or(std::pair(reading.value, Clock::now()));
  if (Clock::now() - foreign_->second < 3 * kRecordInterval) {
    return std::nullopt;
  }
  if (reading.is_of_earlier_release() && decode<std::uint64_t>(reading.value) != 0) {
    return "the trainer runs an earlier release of weightcast; install the same release everywhere";
  }
  if (reading.value == foreign_->first) {
    return std::nullopt;
  }
  return text("a job with another secret has this name in the store, and this process took its ",
              "secret from ", secret_.origin(), "; give every rank of a job the same secret, as ",
              "with WEIGHTCAST_SECRET, and each job its own name");
}

bool LeaderKey::write(const Bytes& expected, const LeaderRecord& record) {
  Bytes value = encode(record);
  const control::Tag tag = secret_.sign("leader " + key_, value);
  value.insert(value.begin(), tag.begin(), tag.end());
  return compare_set(expected, value) == value;
}

void LeaderKey::erase() {
  call([&] { return client_->deleteKey(key_); });
}

}  // namespace weightcast::membership
