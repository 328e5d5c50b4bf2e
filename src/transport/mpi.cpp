#include "transport/mpi.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "control/mpi_call.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {
namespace {

using control::check_mpi;
using control::lock_mpi;
using Kind = Transfer::Kind;

// Buffers travel in segments, so that a relay forwards one while the next arrives. A segment is
// below Open MPI's eager limit for TCP, because the replies of a rendezvous would queue behind what
// the receiver is itself forwarding, and leave the link idle meanwhile.
constexpr std::size_t kSegmentBytes = std::size_t{60} << 10U;
// Requests in flight to or from one peer. Hundreds to a stopped peer block all of shared memory.
constexpr std::size_t kWindow = 64;

/// Makes the parent's duplicates, one at a time. They match by order alone, so they are numbered:
/// a rank that missed an attempt to connect makes that duplicate too, and drops it.
class Duplicates {
 public:
  explicit Duplicates(MPI_Comm parent) : parent_(parent) {}

  Duplicates(const Duplicates&) = delete;
  Duplicates& operator=(const Duplicates&) = delete;

  ~Duplicates() {
    if (request_ != MPI_REQUEST_NULL) {
      keep_for_ever(latest_);
    }
  }

  /// The duplicate with that number, or null if it is not made yet.
  MPI_Comm poll(std::uint64_t number) {
    while (true) {
      int done = 0;
      check_mpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), "connecting");
      if (done == 0) {
        return MPI_COMM_NULL;
      }
      if (started_ == number) {
        return *latest_;
      }
      check_mpi(MPI_Comm_idup(parent_, latest_.get(), &request_), "connecting");
      ++started_;
    }
  }

 private:
  MPI_Comm parent_;
  std::uint64_t started_ = 0;
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::shared_ptr<MPI_Comm> latest_ = std::make_shared<MPI_Comm>();  ///< MPI may write it late
};

/// A transfer under way. Its counts are of bytes from the start of the buffer.
struct Flow {
  Transfer transfer;
  bool incoming = false;
  /// Earlier flows that fill some of what this one sends.
  std::vector<std::shared_ptr<const Flow>> sources = {};
  std::size_t started = 0;
  std::size_t finished = 0;

  [[nodiscard]] bool done() const { return finished == transfer.bytes.size(); }

  /// Whether this flow has yet to write some of `bytes`.
  [[nodiscard]] bool will_fill(std::span<const std::byte> bytes) const {
    const std::span<const std::byte> rest = transfer.bytes.subspan(finished);
    const std::less<> before;
    return incoming && !rest.empty() && before(rest.data(), bytes.data() + bytes.size()) &&
           before(bytes.data(), rest.data() + rest.size());
  }

  [[nodiscard]] std::span<std::byte> next_segment() const {
    const std::span<std::byte> rest = transfer.bytes.subspan(started);
    return transfer.kind == Kind::broadcast ? rest
                                            : rest.first(std::min(rest.size(), kSegmentBytes));
  }
};

void check_transfer(int code, const Transfer& transfer) {
  if (code != MPI_SUCCESS) {
    const char* doing = transfer.kind == Kind::receive ? "receiving from" : "broadcasting from";
    check_mpi(code,
              text(transfer.kind == Kind::send ? "sending to" : doing, " rank ", transfer.peer));
  }
}

/// Flows that MPI matches by order: those to one peer, those from one peer, or all broadcasts.
class Lane {
 public:
  void add(std::shared_ptr<Flow> flow) { waiting_.push_back(std::move(flow)); }

  [[nodiscard]] bool in_flight() const { return !segments_.empty(); }

  /// Returns whether anything moved.
  bool advance(MPI_Comm comm) {
    bool moved = false;
    while (finish_segment()) {
      moved = true;
    }
    while (start_segment(comm)) {
      moved = true;
    }
    return moved;
  }

 private:
  struct Segment {
    std::shared_ptr<Flow> flow;
    std::size_t bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  bool finish_segment() {
    if (segments_.empty()) {
      return false;
    }
    Segment& oldest = segments_.front();
    const Transfer& transfer = oldest.flow->transfer;
    int done = 0;
    MPI_Status status;
    check_transfer(MPI_Test(&oldest.request, &done, &status), transfer);
    if (done == 0) {
      return false;
    }
    if (transfer.kind == Kind::receive) {
      int count = 0;
      check_transfer(MPI_Get_count(&status, MPI_BYTE, &count), transfer);
      if (std::cmp_not_equal(count, oldest.bytes)) {
        throw Failure(text("rank ", transfer.peer, " sent fewer than the ", transfer.bytes.size(),
                           " bytes that were expected"));
      }
    }
    oldest.flow->finished += oldest.bytes;
    segments_.pop_front();
    return true;
  }

  bool start_segment(MPI_Comm comm) {
    if (waiting_.empty() || segments_.size() == kWindow) {
      return false;
    }
    Flow& flow = *waiting_.front();
    const std::span<std::byte> bytes = flow.next_segment();
    if (std::ranges::any_of(flow.sources, [&](const auto& by) { return by->will_fill(bytes); })) {
      return false;
    }
    Segment& segment = segments_.emplace_back(Segment{waiting_.front(), bytes.size()});
    check_transfer(start(flow, bytes, comm, &segment.request), flow.transfer);
    flow.started += bytes.size();
    if (flow.started == flow.transfer.bytes.size()) {
      waiting_.pop_front();
    }
    return true;
  }

  static int start(const Flow& flow, std::span<std::byte> bytes, MPI_Comm comm,
                   MPI_Request* request) {
    const auto count = static_cast<int>(bytes.size());
    const int peer = flow.transfer.peer;
    if (flow.transfer.kind == Kind::broadcast) {
      return MPI_Ibcast(bytes.data(), count, MPI_BYTE, peer, comm, request);
    }
    if (flow.incoming) {
      return MPI_Irecv(bytes.data(), count, MPI_BYTE, peer, 0, comm, request);
    }
    // A buffer's first segment waits for its receive. Otherwise a sender could run ahead without
    // limit, and MPI would hold all that it sent in the receiver's memory.
    const auto send = flow.started == 0 ? MPI_Issend : MPI_Isend;
    return send(bytes.data(), count, MPI_BYTE, peer, 0, comm, request);
  }

  std::deque<std::shared_ptr<Flow>> waiting_;  ///< not wholly started
  std::deque<Segment> segments_;
};

class MpiConnection final : public Connection {
 public:
  MpiConnection(std::shared_ptr<Duplicates> duplicates, std::uint64_t number, int rank)
      : duplicates_(std::move(duplicates)), number_(number), rank_(rank) {}

  ~MpiConnection() override {
    // A communicator with traffic on it is never freed, so that no later one takes its messages.
    if (!established() || aborted_ || !rounds_.empty()) {
      return;
    }
    const auto lock = lock_mpi();
    int finalized = 0;
    if (MPI_Finalized(&finalized) == MPI_SUCCESS && finalized == 0) {
      MPI_Comm_free(&comm_);
    }
  }

  void post(Round round) override {
    Flows flows;
    for (const Transfer& transfer : admit(std::move(round))) {
      const bool incoming = transfer.kind != Kind::send && transfer.peer != rank_;
      flows.push_back(std::make_shared<Flow>(Flow{transfer, incoming}));
      find_sources(*flows.back());
      lanes_[{transfer.kind, transfer.kind == Kind::broadcast ? 0 : transfer.peer}].add(
          flows.back());
    }
    rounds_.push_back(std::move(flows));
  }

  std::size_t poll() override {
    if (!established()) {
      const auto lock = lock_mpi();
      comm_ = duplicates_->poll(number_);
    }
    std::size_t completed = 0;
    for (bool moved = established(); moved && completed == 0;) {
      moved = advance();
      while (!rounds_.empty() && std::ranges::all_of(rounds_.front(), &Flow::done)) {
        rounds_.pop_front();
        ++completed;
      }
    }
    return completed;
  }

  [[nodiscard]] bool established() const override { return comm_ != MPI_COMM_NULL; }

  // MPI cannot take back a send, a collective or a matched receive, so requests are left running.
  void abort(std::shared_ptr<void> lent) noexcept override {
    aborted_ = true;
    if (std::ranges::any_of(lanes_, [](const auto& lane) { return lane.second.in_flight(); })) {
      keep_for_ever(std::move(lent));
    }
  }

 private:
  using Flows = std::vector<std::shared_ptr<Flow>>;

  void find_sources(Flow& flow) const {
    for (const Flows& earlier : rounds_) {
      std::ranges::copy_if(earlier, std::back_inserter(flow.sources), [&](const auto& other) {
        return other->will_fill(flow.transfer.bytes);
      });
    }
  }

  bool advance() {
    const auto lock = lock_mpi();
    bool moved = false;
    for (auto& [key, lane] : lanes_) {
      moved |= lane.advance(comm_);
    }
    return moved;
  }

  std::shared_ptr<Duplicates> duplicates_;
  std::uint64_t number_;
  int rank_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  bool aborted_ = false;
  std::deque<Flows> rounds_;
  std::map<std::pair<Kind, int>, Lane> lanes_;
};

/// An invitation is the number of the duplicate to use.
class MpiConnector final : public Connector {
 public:
  explicit MpiConnector(MPI_Comm parent) : duplicates_(std::make_shared<Duplicates>(parent)) {
    const auto lock = lock_mpi();
    check_mpi(MPI_Comm_rank(parent, &rank_), "asking for this rank");
  }

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }

  Bytes invite() override {
    invited_ = std::max(invited_, connected_) + 1;
    const auto bytes = std::as_bytes(std::span(&invited_, 1));
    return {bytes.begin(), bytes.end()};
  }

  std::unique_ptr<Connection> connect(const Bytes& invitation) override {
    std::uint64_t number = 0;
    if (invitation.size() == sizeof number) {
      std::memcpy(&number, invitation.data(), sizeof number);
    }
    if (number <= connected_) {
      throw Failure("the invitation is not a new one from the MPI transport");
    }
    connected_ = number;
    return std::make_unique<MpiConnection>(duplicates_, number, rank_);
  }

 private:
  std::shared_ptr<Duplicates> duplicates_;
  int rank_ = 0;
  std::uint64_t invited_ = 0;
  std::uint64_t connected_ = 0;
};

}  // namespace

std::unique_ptr<Connector> mpi_connector(MPI_Comm parent) {
  return std::make_unique<MpiConnector>(parent);
}

}  // namespace weightcast::transport
