#include "transport/mpi.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <tuple>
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

// Broadcasts are ordered apart from other transfers, so a connection has a tag for each.
constexpr int kTagsPerConnection = 2;

/// A send or a receive under way. It travels in segments, so that a relay forwards one while the
/// next arrives. Its counts are of bytes from the start of the buffer.
struct Flow {
  Transfer transfer;
  /// Earlier flows that fill some of what this one sends.
  std::vector<std::shared_ptr<const Flow>> sources = {};
  std::size_t started = 0;
  std::size_t finished = 0;

  [[nodiscard]] bool done() const { return finished == transfer.bytes.size(); }

  /// Whether this flow has yet to write some of `bytes`.
  [[nodiscard]] bool will_fill(std::span<const std::byte> bytes) const {
    const std::span<const std::byte> rest = transfer.bytes.subspan(finished);
    return transfer.kind == Kind::receive && !rest.empty() && overlap(rest, bytes);
  }

  [[nodiscard]] std::span<std::byte> next_segment() const {
    const std::span<std::byte> rest = transfer.bytes.subspan(started);
    return rest.first(std::min(rest.size(), control::kMpiSegmentBytes));
  }
};

void check_transfer(int code, const Transfer& transfer) {
  if (code != MPI_SUCCESS) {
    check_mpi(code, text(transfer.kind == Kind::send ? "sending to" : "receiving from", " rank ",
                         transfer.peer));
  }
}

/// Flows that MPI matches by order: those with one tag, either to or from one peer.
class Lane {
 public:
  Lane(MPI_Comm comm, int tag) : comm_(comm), tag_(tag) {}

  void add(std::shared_ptr<Flow> flow) { waiting_.push_back(std::move(flow)); }

  [[nodiscard]] bool in_flight() const { return !segments_.empty(); }

  /// Returns whether anything moved.
  bool advance() {
    bool moved = false;
    while (finish_segment()) {
      moved = true;
    }
    while (start_segment()) {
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

  bool start_segment() {
    if (waiting_.empty() || segments_.size() == control::kMpiWindow) {
      return false;
    }
    Flow& flow = *waiting_.front();
    const std::span<std::byte> bytes = flow.next_segment();
    if (std::ranges::any_of(flow.sources, [&](const auto& by) { return by->will_fill(bytes); })) {
      return false;
    }
    Segment& segment = segments_.emplace_back(Segment{waiting_.front(), bytes.size()});
    check_transfer(start(flow, bytes, &segment.request), flow.transfer);
    flow.started += bytes.size();
    if (flow.started == flow.transfer.bytes.size()) {
      waiting_.pop_front();
    }
    return true;
  }

  int start(const Flow& flow, std::span<std::byte> bytes, MPI_Request* request) const {
    const auto count = static_cast<int>(bytes.size());
    const int peer = flow.transfer.peer;
    if (flow.transfer.kind == Kind::receive) {
      return MPI_Irecv(bytes.data(), count, MPI_BYTE, peer, tag_, comm_, request);
    }
    // A buffer's first segment waits for its receive. Otherwise a sender could run ahead without
    // limit, and MPI would hold all that it sent in the receiver's memory.
    const auto send = flow.started == 0 ? MPI_Issend : MPI_Isend;
    return send(bytes.data(), count, MPI_BYTE, peer, tag_, comm_, request);
  }

  MPI_Comm comm_;
  int tag_;
  std::deque<std::shared_ptr<Flow>> waiting_;  ///< not wholly started
  std::deque<Segment> segments_;
};

class MpiConnection final : public Connection {
 public:
  MpiConnection(MPI_Comm comm, int tag, const std::vector<int>& members) : comm_(comm), tag_(tag) {
    const auto lock = lock_mpi();
    check_mpi(MPI_Comm_rank(comm, &rank_), "asking for this rank");
    const auto place =
        static_cast<std::size_t>(std::ranges::find(members, rank_) - members.begin());
    previous_ = members[(place + members.size() - 1) % members.size()];
    next_ = members[(place + 1) % members.size()];
  }

  void post(Round round) override {
    const Round transfers = admit(std::move(round));
    rounds_.emplace_back();
    for (const Transfer& transfer : transfers) {
      if (transfer.kind != Kind::broadcast) {
        add(transfer, tag_);
        continue;
      }
      // A chain from the root, because MPI's own broadcast needs every rank of the communicator.
      for (const Transfer& hop : link_of_chain(transfer, previous_, rank_, next_)) {
        add(hop, tag_ + 1);
      }
    }
  }

  std::size_t poll() override {
    established_ = true;
    std::size_t completed = 0;
    for (bool moved = true; moved && completed == 0;) {
      moved = advance();
      while (!rounds_.empty() && std::ranges::all_of(rounds_.front(), &Flow::done)) {
        rounds_.pop_front();
        ++completed;
      }
    }
    return completed;
  }

  [[nodiscard]] bool established() const override { return established_; }

  // MPI cannot take back a send or a matched receive, so requests are left running.
  void abort(std::shared_ptr<void> lent) noexcept override {
    if (std::ranges::any_of(lanes_, [](const auto& lane) { return lane.second.in_flight(); })) {
      keep_for_ever(std::move(lent));
    }
  }

 private:
  using Flows = std::vector<std::shared_ptr<Flow>>;

  /// Adds a send or a receive to the latest round.
  void add(const Transfer& transfer, int tag) {
    auto flow = std::make_shared<Flow>(Flow{transfer});
    for (const Flows& earlier : rounds_) {
      std::ranges::copy_if(earlier, std::back_inserter(flow->sources),
                           [&](const auto& other) { return other->will_fill(transfer.bytes); });
    }
    lanes_.try_emplace({transfer.kind, transfer.peer, tag}, comm_, tag).first->second.add(flow);
    rounds_.back().push_back(std::move(flow));
  }

  bool advance() {
    const auto lock = lock_mpi();
    bool moved = false;
    for (auto& [key, lane] : lanes_) {
      moved |= lane.advance();
    }
    return moved;
  }

  MPI_Comm comm_;
  int tag_;
  int rank_ = 0;
  int previous_ = 0;  ///< among the members, in a ring
  int next_ = 0;
  bool established_ = false;
  std::deque<Flows> rounds_;
  std::map<std::tuple<Kind, int, int>, Lane> lanes_;
};

/// The first tag of the connection with that number.
int first_tag(std::uint64_t number) {
  const auto lock = lock_mpi();
  const int* highest = nullptr;
  int found = 0;
  check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest), &found),
            "asking for the highest tag");
  constexpr int kPromised = 32767;
  const int limit = (found != 0 ? *highest : kPromised) / kTagsPerConnection;
  if (std::cmp_greater_equal(number, limit)) {
    throw Failure(text("this MPI has tags for only ", limit, " connections; make a new World"));
  }
  return static_cast<int>(number) * kTagsPerConnection;
}

/// An invitation is the number of the connection.
class MpiConnector final : public Connector {
 public:
  MpiConnector(std::shared_ptr<MpiFabric> fabric, std::vector<int> members)
      : fabric_(std::move(fabric)), members_(std::move(members)) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }

  Bytes make_unique_id() override {
    fabric_->invited = std::max(fabric_->invited, fabric_->joined) + 1;
    const auto bytes = std::as_bytes(std::span(&fabric_->invited, 1));
    return {bytes.begin(), bytes.end()};
  }

  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    std::uint64_t number = 0;
    if (unique_id.size() == sizeof number) {
      std::memcpy(&number, unique_id.data(), sizeof number);
    }
    if (number <= fabric_->joined) {
      throw Failure("the invitation is not a new one from the MPI transport");
    }
    const int tag = first_tag(number);
    fabric_->joined = number;
    return std::make_unique<MpiConnection>(fabric_->comm, tag, members_);
  }

 private:
  std::shared_ptr<MpiFabric> fabric_;
  std::vector<int> members_;
};

}  // namespace

std::unique_ptr<Connector> mpi_connector(std::shared_ptr<MpiFabric> fabric,
                                         std::vector<int> members) {
  return std::make_unique<MpiConnector>(std::move(fabric), std::move(members));
}

}  // namespace weightcast::transport
