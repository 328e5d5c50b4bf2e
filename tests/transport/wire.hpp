// What the transport tests share. They run on whichever transport the program was linked for.
#pragma once

#include <gtest/gtest.h>
#include <mpi.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>

#include "base/backoff.hpp"
#include "mpi/transport.hpp"
#include "support/gpu.hpp"
#include "support/ranks.hpp"
#include "transport/among.hpp"
#include "transport/nccl.hpp"
#include "transport/store_connector.hpp"
#include "transport/ucx.hpp"

namespace weightcast::transport {

/// Memory that may be on a GPU. It has no elements to index, so that a test must copy them.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::span<std::byte> bytes) : bytes_(bytes) {}

  [[nodiscard]] Buffer from(std::size_t offset) const { return Buffer(bytes_.subspan(offset)); }
  [[nodiscard]] Transfer as(Transfer::Kind kind, int peer) const { return {kind, peer, bytes_}; }

  [[nodiscard]] Bytes read() const {
    Bytes contents(bytes_.size());
    test::copy_now(contents.data(), bytes_.data(), contents.size());
    return contents;
  }

 private:
  std::span<std::byte> bytes_;
};

inline Transfer send(int to, Buffer buffer) { return buffer.as(Transfer::Kind::send, to); }
inline Transfer receive(int from, Buffer buffer) {
  return buffer.as(Transfer::Kind::receive, from);
}
inline Transfer broadcast(int root, Buffer buffer) {
  return buffer.as(Transfer::Kind::broadcast, root);
}

inline Bytes noise(std::size_t seed, std::size_t bytes) {
  std::minstd_rand random(seed + 1);
  Bytes result(bytes);
  std::ranges::generate(result, [&] { return static_cast<std::byte>(random() >> 8U); });
  return result;
}

inline bool holds(Buffer buffer, std::size_t seed) {
  const Bytes contents = buffer.read();
  return contents == noise(seed, contents.size());
}

inline bool holds(const Transfer& transfer, std::size_t seed) {
  return holds(Buffer(transfer.bytes), seed);
}

/// One for all tests, so each also shows that what the earlier ones abandoned does no harm.
inline std::shared_ptr<MpiFabric> fabric() {
  static const auto shared = [] {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return std::make_shared<MpiFabric>(MpiFabric{comm});
  }();
  return shared;
}

class Wire : public testing::Test {
 protected:
  Wire() {
    std::vector<int> everyone(size_);
    std::iota(everyone.begin(), everyone.end(), 0);
    connector_ = connector_for(everyone);
  }

  ~Wire() override { connection_.reset(); }

  /// All ranks make their first call together.
  [[nodiscard]] std::unique_ptr<Connector> connector_for(const std::vector<int>& members) const {
    const Options options = test::options();
    if (options.transport == Transport::mpi) {
      return mpi_connector(fabric(), members, rank_);
    }
    if (options.transport == Transport::ucx) {
      return ucx_connector(members, rank_, std::nullopt, device::Memory::host);
    }
    if (!options.gpu) {
      return test::store_connector(members);
    }
    // Ranks that share a GPU each count as a node, which allows the most channels.
    const int channels =
        std::getenv("NCCL_HOSTID") != nullptr ? kNcclChannelsPerNetPeer : kNcclChannelsOverPcie;
    return connector_among(members, rank_, [&](int rank, int size) {
      return nccl_connector(*options.gpu, rank, size, channels);
    });
  }

  /// All ranks call this, and get the root's bytes.
  static Bytes share(Bytes bytes, int root) {
    auto length = static_cast<int>(bytes.size());
    MPI_Bcast(&length, 1, MPI_INT, root, MPI_COMM_WORLD);
    bytes.resize(static_cast<std::size_t>(length));
    MPI_Bcast(bytes.data(), length, MPI_BYTE, root, MPI_COMM_WORLD);
    return bytes;
  }

  /// All ranks call this. They learn one another's addresses, and get rank 0's unique id.
  Bytes unique_id() {
    const Bytes own = connector_->make_address();
    std::map<int, Bytes> addresses;
    for (int rank = 0; rank < size_; ++rank) {
      addresses[rank] = share(own, rank);
    }
    connector_->learn_addresses(addresses);
    return share(rank_ == 0 ? connector_->make_unique_id() : Bytes(), 0);
  }

  void connect() {
    connection_.reset();
    connection_ = connector_->connect(unique_id());
  }

  /// A buffer that lives until the test ends, or until `abort`.
  Buffer holding(const Bytes& contents) {
    const std::size_t bytes = contents.size();
    std::byte* data = slots_->emplace_back(device_->make_slot(bytes, connector_->memory()))->data();
    test::copy_now(data, contents.data(), bytes);
    return Buffer({data, bytes});
  }

  Buffer blank(std::size_t bytes) { return holding(Bytes(bytes, std::byte{0xFF})); }
  Buffer filled(std::size_t seed, std::size_t bytes) { return holding(noise(seed, bytes)); }

  /// Polls until that many rounds have completed or time is up, and returns how many did.
  std::size_t poll(std::size_t rounds, Seconds limit = test::options().timeout) {
    const auto deadline = Clock::now() + limit;
    const Backoff backoff;
    std::size_t completed = connection_->poll();
    while (completed < rounds && Clock::now() < deadline) {
      backoff.pause();
      completed += connection_->poll();
    }
    return completed;
  }

  void establish() {
    connect();
    connection_->post({});
    ASSERT_EQ(poll(1), 1);
    test::barrier();
  }

  /// Returns a watch on the buffers made so far.
  std::weak_ptr<void> abort() {
    const std::weak_ptr<void> watch = slots_;
    connection_->abort(std::exchange(slots_, std::make_shared<Slots>()));
    connection_.reset();
    return watch;
  }

  /// Checks the connection by passing a buffer to the next rank.
  void expect_ring_works(std::size_t seed) {
    const Buffer in = blank(1000);
    connection_->post({send(next_, filled(seed + rank_, 1000)), receive(previous_, in)});
    ASSERT_EQ(poll(1), 1);
    EXPECT_TRUE(holds(in, seed + previous_));
  }

  using Slots = std::deque<std::unique_ptr<device::Slot>>;

  const int rank_ = test::rank();
  const int size_ = test::size();
  const int next_ = (rank_ + 1) % size_;
  const int previous_ = (rank_ + size_ - 1) % size_;
  std::shared_ptr<device::Device> device_ = device::open(test::options().gpu);
  std::shared_ptr<Slots> slots_ = std::make_shared<Slots>();
  std::unique_ptr<Connector> connector_;
  std::unique_ptr<Connection> connection_;
};

}  // namespace weightcast::transport
