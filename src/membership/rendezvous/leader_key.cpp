#include "membership/rendezvous/leader_key.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/failure.hpp"
#include "transport/c10d_error.hpp"

namespace weightcast::membership {

auto fields(Is<LeaderRecord> auto& it) {
  return std::tie(it.id, it.lineage, it.generation, it.rewrites, it.address, it.host);
}

namespace {

Failure store_failure(const std::string& reason) {
  return Failure(
      text("the store failed: ", reason, "\nCheck that the process which hosts it is alive."));
}

}  // namespace

std::optional<control::Address> address_of(const Store& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const Store base = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(base.get());
  return tcp != nullptr ? std::optional(control::Address{tcp->getHost(), tcp->getPort()})
                        : std::nullopt;
}

// Every release has used this key, and so finds the others' values in it.
LeaderKey::LeaderKey(Store store, const std::string& name, control::Secret secret)
    : store_(std::move(store)), key_(name + "/notice/0"), secret_(std::move(secret)) {}

auto LeaderKey::call(const auto& work) {
  if (const std::optional<control::Address> address = address_of(store_)) {
    try {
      if (!sentinel_ && !(sentinel_ = control::Socket::reach(*address))) {
        throw Failure("it refuses connections");
      }
      std::byte unused{};
      std::ignore = sentinel_->receive({&unused, 1});
    } catch (const Failure& failure) {
      sentinel_.reset();
      throw store_failure(text("nothing answers at ", address->text()));
    }
  }
  try {
    if (!failure_) {
      return work();
    }
  } catch (const std::exception& error) {
    failure_ = transport::reason_for(error);  // a client whose connection has broken stays broken
  }
  throw store_failure(*failure_);
}

Bytes LeaderKey::compare_set(const Bytes& expected, const Bytes& desired) {
  const auto to_value = [](const Bytes& bytes) {
    const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
    return std::vector(first, first + bytes.size());
  };
  const auto value =
      call([&] { return store_->compareSet(key_, to_value(expected), to_value(desired)); });
  const auto bytes = std::as_bytes(std::span(value));
  return {bytes.begin(), bytes.end()};
}

LeaderKey::Reading LeaderKey::read() {
  // `get` would wait for a missing key. This changes nothing, and returns its guess for one.
  const Bytes guess = encode(std::string("missing"));
  Reading reading{compare_set(guess, guess), std::nullopt};
  if (reading.value == guess) {
    reading.value.clear();
  }
  const std::span value(reading.value);
  if (value.size() > sizeof(control::Tag)) {
    const auto content = value.subspan(sizeof(control::Tag));
    if (secret_.verify("leader", content, value.first(sizeof(control::Tag)))) {
      reading.record = decode<LeaderRecord>(content);
    }
  }
  reading.obstacle = find_obstacle(reading);
  return reading;
}

/// A dead job leaves a value that never changes, and this job's rank 0 soon repairs a damaged one.
std::optional<std::string> LeaderKey::find_obstacle(const Reading& reading) {
  if (reading.record || reading.value.empty()) {
    foreign_.reset();
    return std::nullopt;
  }
  foreign_ = foreign_.value_or(std::pair(reading.value, Clock::now()));
  if (Clock::now() - foreign_->second < 3 * kRecordInterval) {
    return std::nullopt;
  }
  if (reading.value.size() == sizeof(std::uint64_t) && decode<std::uint64_t>(reading.value) != 0) {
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
  const control::Tag tag = secret_.sign("leader", value);
  value.insert(value.begin(), tag.begin(), tag.end());
  return compare_set(expected, value) == value;
}

void LeaderKey::erase() {
  call([&] { return store_->deleteKey(key_); });
}

}  // namespace weightcast::membership
