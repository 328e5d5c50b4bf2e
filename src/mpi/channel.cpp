#include "mpi/channel.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <span>
#include <utility>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "base/text.hpp"
#include "mpi/call.hpp"
#include "mpi/faults.hpp"

namespace weightcast::control {
namespace {

// The launcher reports a death, and its report can overtake the dead rank's last messages.
constexpr std::chrono::milliseconds kDeathReportDelay{50};

/// A message travels as full segments, and then one that is shorter.
struct Segment {
  Bytes bytes;
  MPI_Request request = MPI_REQUEST_NULL;  ///< until it starts

  [[nodiscard]] bool is_last() const { return bytes.size() < kMpiSegmentBytes; }
};

/// A segment under way cannot be cancelled, and a peer that thaws would still use its buffer. So it
/// goes to a list that is never destroyed, and outlives every exit handler.
void abandon(std::list<Segment>& segments) {
  static auto* const abandoned = new std::list<Segment>;
  std::erase_if(segments, [](const Segment& one) { return one.request == MPI_REQUEST_NULL; });
  abandoned->splice(abandoned->end(), segments);
}

std::unique_lock<std::mutex> enter_mpi() {
  auto lock = lock_mpi();
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0) {
    throw Failure("MPI is finalised; destroy every Broadcaster before MPI_Finalize");
  }
  return lock;
}

/// The traffic with one rank, which holds up no other's. Every call needs the MPI lock.
class Peer {
 public:
  Peer(MPI_Comm comm, int tag, int rank) : comm_(comm), tag_(tag), rank_(rank) {}
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;

  ~Peer() {
    abandon(outgoing_);
    abandon(incoming_);
  }

  void send(std::span<const std::byte> rest) {
    for (bool is_queued = false; !is_queued;) {
      const auto part = rest.first(std::min(rest.size(), kMpiSegmentBytes));
      is_queued = outgoing_.emplace_back(Segment{{part.begin(), part.end()}}).is_last();
      rest = rest.subspan(part.size());
    }
    advance_sends();
  }

  void advance_sends() {
    while (!died_ && started_ > 0 && has_finished(outgoing_.front()).value_or(false)) {
      outgoing_.pop_front();
      --started_;
    }
    for (auto next = std::next(outgoing_.begin(), started_);
         !died_ && next != outgoing_.end() && std::cmp_less(started_, kMpiWindow);
         ++next, ++started_) {
      succeeded(MPI_Isend(next->bytes.data(), static_cast<int>(next->bytes.size()), MPI_BYTE, rank_,
                          tag_, comm_, &next->request));
    }
    if (died_) {
      abandon(outgoing_);
      started_ = 0;
    }
  }

  /// Returns whether it ends a message.
  bool start_receive(MPI_Message& message, int size) {
    Segment& segment = incoming_.emplace_back(Segment{Bytes(size)});
    has_ended_ |=
        !succeeded(MPI_Imrecv(segment.bytes.data(), size, MPI_BYTE, &message, &segment.request));
    return segment.is_last();
  }

  std::optional<Envelope> next_message() {
    while (!has_ended_ && !incoming_.empty()) {
      const std::optional<bool> is_here = has_finished(incoming_.front());
      if (!is_here.value_or(false)) {
        has_ended_ = !is_here.has_value();
        break;
      }
      const Segment segment = std::move(incoming_.front());
      incoming_.pop_front();
      arriving_.insert(arriving_.end(), segment.bytes.begin(), segment.bytes.end());
      if (segment.is_last()) {
        return Envelope{rank_, std::exchange(arriving_, {})};
      }
    }
    return std::nullopt;
  }

  std::optional<Envelope> report_death() {
    if (!died_ || is_death_reported_ || Clock::now() - *died_ < kDeathReportDelay) {
      return std::nullopt;
    }
    is_death_reported_ = has_ended_ = true;
    return Envelope{.from = rank_, .bytes = {}, .kind = Envelope::Kind::peer_down};
  }

  void note_death() { died_ = died_.value_or(Clock::now()); }
  void stop_awaiting() { is_abandoned_ = true; }
  [[nodiscard]] bool flushed() const { return is_abandoned_ || outgoing_.empty(); }

 private:
  /// A call fails quietly if the reason is that the rank is dead.
  bool succeeded(int code) {
    if (code == MPI_SUCCESS) {
      return true;
    }
    if (!is_death(code)) {
      check_mpi(code, text("exchanging a control message with rank ", rank_));
    }
    note_death();
    return false;
  }

  /// Nothing if it never will, because the rank is dead.
  std::optional<bool> has_finished(Segment& segment) {
    int done = 0;
    const int code = MPI_Test(&segment.request, &done, MPI_STATUS_IGNORE);
    return succeeded(code) ? std::optional(done != 0) : std::nullopt;
  }

  MPI_Comm comm_;
  int tag_;
  int rank_;
  std::list<Segment> outgoing_;
  std::ptrdiff_t started_ = 0;  ///< of those
  std::list<Segment> incoming_;
  Bytes arriving_;  ///< the segments so far of the next message
  std::optional<Clock::time_point> died_;
  bool has_ended_ = false;  ///< a segment was lost, or the death is reported: no message may follow
  bool is_death_reported_ = false;
  bool is_abandoned_ = false;
};

class MpiChannel final : public Channel {
 public:
  MpiChannel(MPI_Comm comm, int tag) : comm_(comm), tag_(tag) {}
  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;

  ~MpiChannel() override {
    const auto lock = lock_mpi();
    peers_.clear();
  }

  void send(std::span<const int> to, const Bytes& bytes) override {
    const auto lock = enter_mpi();
    note_deaths();
    for (const int rank : to) {
      peer(rank).send(bytes);
    }
  }

  std::optional<Envelope> receive() override {
    const auto lock = enter_mpi();
    advance_sends();
    const bool is_quiet = start_receives();
    for (auto& [rank, from] : peers_) {
      std::optional<Envelope> envelope = from.next_message();
      if (!envelope && is_quiet) {
        envelope = from.report_death();
      }
      if (envelope) {
        return envelope;
      }
    }
    return std::nullopt;
  }

  bool flushed() override {
    const auto lock = enter_mpi();
    advance_sends();
    return std::ranges::all_of(peers_, [](const auto& entry) { return entry.second.flushed(); });
  }

  void stop_awaiting(int rank) override {
    const auto lock = lock_mpi();
    peer(rank).stop_awaiting();
  }

 private:
  Peer& peer(int rank) { return peers_.try_emplace(rank, comm_, tag_, rank).first->second; }

  void note_deaths() {
    if (const std::size_t deaths = acknowledge_deaths(comm_);
        deaths != std::exchange(deaths_, deaths)) {
      for (const int rank : dead_ranks(comm_)) {
        peer(rank).note_death();
      }
    }
  }

  void advance_sends() {
    note_deaths();
    for (auto& [rank, to] : peers_) {
      to.advance_sends();
    }
  }

  /// Goes as far as the end of some message. Returns true if it ran out of segments first.
  bool start_receives() {
    while (true) {
      int found = 0;
      MPI_Message message = MPI_MESSAGE_NULL;
      MPI_Status status;
      const int code = MPI_Improbe(MPI_ANY_SOURCE, tag_, comm_, &found, &message, &status);
      if (is_death(code)) {
        return false;  // the next call acknowledges it
      }
      check_mpi(code, "looking for control messages");
      if (found == 0) {
        return true;
      }
      int size = 0;
      MPI_Get_count(&status, MPI_BYTE, &size);
      if (peer(status.MPI_SOURCE).start_receive(message, size)) {
        return false;
      }
    }
  }

  MPI_Comm comm_;
  int tag_;
  std::map<int, Peer> peers_;
  std::size_t deaths_ = 0;
};

}  // namespace

std::unique_ptr<Channel> mpi_channel(MPI_Comm comm, int tag) {
  return std::make_unique<MpiChannel>(comm, tag);
}

}  // namespace weightcast::control
