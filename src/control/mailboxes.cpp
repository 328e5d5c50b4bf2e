#include "control/mailboxes.hpp"

#include <algorithm>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/backoff.hpp"
#include "base/codec.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::control {

namespace {

/// A TCPStore drops a client that sends a value of more than 8 MiB.
constexpr std::size_t kFrameBytes = std::size_t{4} << 20U;
/// A TCPStore cannot wait for ever, or for more milliseconds than an `int` holds.
constexpr std::chrono::days kLongestWait{24};
constexpr MemberId kNobody = 0;
/// A goodbye on this channel follows the real one and its ring, and has no ring of its own.
constexpr std::uint32_t kGoodbyeIsRung = 1;
/// Only a member that dies or freezes in the middle of its goodbye takes this long to finish it.
constexpr std::chrono::seconds kLongestGoodbye{1};

using Value = std::vector<std::uint8_t>;

Value to_value(const auto& content) {
  const Bytes bytes = encode(content);
  const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
  return {first, first + bytes.size()};
}

template <typename T>
T from_value(const Value& value) {
  return decode<T>(std::as_bytes(std::span(value)));
}

}  // namespace

Mailboxes::Mailboxes(Clients clients, std::string name, MemberId own)
    : clients_(std::move(clients)), name_(std::move(name)), own_(own) {
  try {
    store_ = clients_.take();
    store_->queueLen(key("mail", own_));
  } catch (const c10::NotImplementedError&) {
    throw UsageError("this store has no queues; use a TCPStore, and leave its use_libuv on");
  }
}

// If the store has gone, the next user of this client finds that out at once.
Mailboxes::~Mailboxes() { clients_.give_back(std::move(store_)); }

void Mailboxes::send(MemberId to, std::uint32_t channel, std::span<const std::byte> bytes) {
  do {
    const auto part = bytes.first(std::min(bytes.size(), kFrameBytes));
    bytes = bytes.subspan(part.size());
    push(to, {own_, bytes.empty() ? Frame::Kind::last_part : Frame::Kind::part, channel,
              Bytes(part.begin(), part.end())});
  } while (!bytes.empty());
}

void Mailboxes::say_goodbye(MemberId to) { push_goodbye(own_, to); }

void Mailboxes::presume_gone(MemberId member) { push_goodbye(member, own_); }

std::vector<Frame> Mailboxes::collect() {
  const Clock::time_point deadline = Clock::now() + kLongestWait;
  try {
    store_->wait({key("bell", own_)}, kLongestWait);
  } catch (const c10::DistStoreError&) {
    if (Clock::now() < deadline) {
      throw;
    }
  }
  std::vector<Frame> frames;
  std::set<MemberId> leaving;
  const Clock::time_point limit = Clock::now() + kLongestGoodbye;
  for (const Backoff backoff;; backoff.pause()) {
    for (Frame& frame : take_frames()) {
      const bool is_goodbye = frame.kind == Frame::Kind::goodbye;
      if (is_goodbye && frame.channel == kGoodbyeIsRung) {
        leaving.erase(frame.from);
        continue;
      }
      if (is_goodbye) {
        leaving.insert(frame.from);
      }
      frames.push_back(std::move(frame));
    }
    if (leaving.empty() || Clock::now() >= limit) {
      return frames;
    }
  }
}

std::vector<Frame> Mailboxes::take_frames() {
  std::vector<Frame> frames;
  for (const Value& value : empty_out(own_)) {
    try {
      frames.push_back(from_value<Frame>(value));
    } catch (const Failure&) {
      log::warn("something in this rank's mailbox is not mail; check who uses the store");
    }
  }
  return frames;
}

void Mailboxes::ring(MemberId member) { store_->set(key("bell", member), Value{1}); }

void Mailboxes::clear(MemberId member) { empty_out(member); }

void Mailboxes::sweep(const std::string& folder) {
  c10d::PrefixStore keys(text(name_, '/', folder), store_);
  for (const std::string& key : keys.listKeys()) {
    keys.deleteKey(key);
  }
}

void Mailboxes::put_up_notice() { store_->set(key("notice", kNobody), to_value(own_)); }

void Mailboxes::take_down_notice() {
  if (read_notice() == own_) {
    store_->deleteKey(key("notice", kNobody));
  }
}

void Mailboxes::blank_notice() {
  store_->compareSet(key("notice", kNobody), to_value(own_), to_value(kNobody));
}

std::optional<MemberId> Mailboxes::read_notice() {
  // `get` would wait for a missing key. This changes nothing, and returns its guess for one.
  const Value nobody = to_value(kNobody);
  const auto member =
      from_value<MemberId>(store_->compareSet(key("notice", kNobody), nobody, nobody));
  return member == kNobody ? std::nullopt : std::optional(member);
}

std::string Mailboxes::key(std::string_view kind, MemberId member) const {
  return text(name_, '/', kind, '/', std::hex, member);
}

void Mailboxes::push(MemberId to, const Frame& frame) {
  store_->queuePush(key("mail", to), to_value(frame));
  ring(to);
}

void Mailboxes::push_goodbye(MemberId from, MemberId to) {
  push(to, {from, Frame::Kind::goodbye});
  store_->queuePush(key("mail", to), to_value(Frame{from, Frame::Kind::goodbye, kGoodbyeIsRung}));
}

std::vector<Value> Mailboxes::empty_out(MemberId member) {
  // First, so that whatever comes after the count below rings it again.
  store_->deleteKey(key("bell", member));
  const std::string mailbox = key("mail", member);
  std::vector<Value> values;
  try {
    for (std::int64_t left = store_->queueLen(mailbox); left > 0; --left) {
      values.push_back(store_->queuePop(mailbox, /*block=*/false));
    }
  } catch (const c10::DistQueueEmptyError&) {
    log::debug("another member is clearing the same mailbox");
  }
  return values;
}

}  // namespace weightcast::control
