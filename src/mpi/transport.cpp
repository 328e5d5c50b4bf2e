#include "mpi/transport.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "mpi/call.hpp"
#include "transport/common.hpp"
#include "transport/lane.hpp"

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

/// MPI's calls for a Lane.
struct MpiPort {
  using Request = MPI_Request;

  MPI_Comm comm;
  int tag;

  [[nodiscard]] Request start(const Flow& flow, std::span<std::byte> bytes) const {
    const auto count = static_cast<int>(bytes.size());
    const int peer = flow.transfer.peer;
    const auto send = flow.started == 0 ? MPI_Issend : MPI_Isend;
    Request request = MPI_REQUEST_NULL;
    check_transfer(flow.transfer.kind == Kind::receive
                       ? MPI_Irecv(bytes.data(), count, MPI_BYTE, peer, tag, comm, &request)
                       : send(bytes.data(), count, MPI_BYTE, peer, tag, comm, &request),
                   flow);
    return request;
  }

  static bool test(Request& request, const Flow& flow, std::size_t bytes) {
    int done = 0;
    MPI_Status status;
    check_transfer(MPI_Test(&request, &done, &status), flow);
    if (done != 0 && flow.transfer.kind == Kind::receive) {
      int count = 0;
      check_transfer(MPI_Get_count(&status, MPI_BYTE, &count), flow);
      check_arrival(flow, static_cast<std::size_t>(count), bytes);
    }
    return done != 0;
  }
};

class MpiConnection final : public FlowConnection {
 public:
  MpiConnection(MPI_Comm comm, int tag, const std::vector<int>& members, int rank)
      : FlowConnection(members, rank), port_{comm, tag} {}

  // MPI cannot take back a send or a matched receive, so requests are left running.
  void abort(std::shared_ptr<void> lent) noexcept override {
    if (std::ranges::any_of(lanes_,
                            [](const auto& lane) { return !lane.second.in_flight().empty(); })) {
      keep_for_ever(std::move(lent));
    }
  }

 private:
  void start(std::shared_ptr<Flow> flow) override {
    const std::pair key(flow->transfer.kind, flow->transfer.peer);
    lanes_.try_emplace(key, port_, control::kMpiSegmentBytes, control::kMpiWindow)
        .first->second.add(std::move(flow));
  }

  bool advance() override {
    const auto lock = lock_mpi();
    bool moved = false;
    for (auto& [key, lane] : lanes_) {
      moved |= lane.advance();
    }
    return moved;
  }

  MpiPort port_;
  std::map<std::pair<Kind, int>, Lane<MpiPort>> lanes_;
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
