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
#include "transport/flows.hpp"

namespace weightcast::transport {
namespace {

using control::check_mpi;
using control::lock_mpi;
using Kind = Transfer::Kind;

void check_transfer(int code, const Flow& flow) {
  if (code != MPI_SUCCESS) {
    check_mpi(code, flow.describe());
  }
}

/// Flows that MPI matches by order: those either to one peer or from it.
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
    check_transfer(MPI_Test(&oldest.request, &done, &status), *oldest.flow);
    if (done == 0) {
      return false;
    }
    if (transfer.kind == Kind::receive) {
      int count = 0;
      check_transfer(MPI_Get_count(&status, MPI_BYTE, &count), *oldest.flow);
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
    const std::span<std::byte> bytes = flow.next_segment(control::kMpiSegmentBytes);
    if (bytes.empty()) {
      return false;
    }
    Segment& segment = segments_.emplace_back(Segment{waiting_.front(), bytes.size()});
    check_transfer(start(flow, bytes, &segment.request), flow);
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

class MpiConnection final : public FlowConnection {
 public:
  MpiConnection(MPI_Comm comm, int tag, const std::vector<int>& members, int rank)
      : FlowConnection(members, rank), comm_(comm), tag_(tag) {}

  // MPI cannot take back a send or a matched receive, so requests are left running.
  void abort(std::shared_ptr<void> lent) noexcept override {
    if (std::ranges::any_of(lanes_, [](const auto& lane) { return lane.second.in_flight(); })) {
      keep_for_ever(std::move(lent));
    }
  }

 private:
  void start(std::shared_ptr<Flow> flow) override {
    const std::pair key(flow->transfer.kind, flow->transfer.peer);
    lanes_.try_emplace(key, comm_, tag_).first->second.add(std::move(flow));
  }

  bool advance() override {
    const auto lock = lock_mpi();
    bool moved = false;
    for (auto& [key, lane] : lanes_) {
      moved |= lane.advance();
    }
    return moved;
  }

  MPI_Comm comm_;
  int tag_;
  std::map<std::pair<Kind, int>, Lane> lanes_;
};

/// The tag of the connection with that number.
int tag_of(std::uint64_t number) {
  const auto lock = lock_mpi();
  const int* highest = nullptr;
  int found = 0;
  check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest), &found),
            "asking for the highest tag");
  constexpr int kPromised = 32767;
  const int limit = found != 0 ? *highest : kPromised;
  if (std::cmp_greater_equal(number, limit)) {
    throw Failure(text("this MPI has tags for only ", limit, " connections; make a new World"));
  }
  return static_cast<int>(number);
}

/// A unique id is the number of the connection.
class MpiConnector final : public Connector {
 public:
  MpiConnector(std::shared_ptr<MpiFabric> fabric, std::vector<int> members, int rank)
      : fabric_(std::move(fabric)), members_(std::move(members)), rank_(rank) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }

  Bytes make_unique_id() override {
    fabric_->proposed = std::max(fabric_->proposed, fabric_->joined) + 1;
    const auto bytes = std::as_bytes(std::span(&fabric_->proposed, 1));
    return {bytes.begin(), bytes.end()};
  }

  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    std::uint64_t number = 0;
    if (unique_id.size() == sizeof number) {
      std::memcpy(&number, unique_id.data(), sizeof number);
    }
    if (number <= fabric_->joined) {
      throw Failure("the unique id is not a new one from the MPI transport");
    }
    const int tag = tag_of(number);
    fabric_->joined = number;
    return std::make_unique<MpiConnection>(fabric_->comm, tag, members_, rank_);
  }

 private:
  std::shared_ptr<MpiFabric> fabric_;
  std::vector<int> members_;
  int rank_;
};

}  // namespace

std::unique_ptr<Connector> mpi_connector(std::shared_ptr<MpiFabric> fabric,
                                         std::vector<int> members, int rank) {
  return std::make_unique<MpiConnector>(std::move(fabric), std::move(members), rank);
}

}  // namespace weightcast::transport
