// One UCX worker, and the flows that it carries.
//
// Each connection has a worker of its own. UCX cannot take back a send, but destroying a worker
// closes its queue pairs, sockets and shared queues, so nothing of an aborted connection reaches
// the next one.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "base/backoff.hpp"
#include "base/codec.hpp"
#include "transport/lane.hpp"
#include "transport/ucx_library.hpp"

namespace weightcast::transport {

struct UcxAddress {
  std::string machine;  ///< workers on one machine may reach each other's memory without a NIC
  Bytes worker;
};

auto fields(Is<UcxAddress> auto& it) { return std::tie(it.machine, it.worker); }

/// Every call may call CUDA, or block on the network. One thread calls at a time, with the rank's
/// GPU current.
class UcxWorker final : public FlowConnection {
 public:
  UcxWorker(const std::vector<int>& members, int rank, std::size_t segment_bytes);
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;
  ~UcxWorker() override;

  [[nodiscard]] UcxAddress address() const;
  /// Comes before the first round. Tags derive from `key`, which only the members know.
  void join(std::uint64_t key, std::map<int, UcxAddress> addresses);

  /// Whether anything has moved since the last call.
  [[nodiscard]] bool take_activity() { return std::exchange(has_moved_, false); }
  /// Waits a bounded time for the acknowledgements that peers need to leave this rank.
  void flush() noexcept;
  void abort(std::shared_ptr<void> lent) noexcept override;

 private:
  /// Null if the operation completed at once.
  using Request = std::unique_ptr<void, void (*)(void*)>;

  /// UCX's calls for a Lane.
  struct Port {
    using Request = UcxWorker::Request;

    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucp_tag_t key;  ///< of this connection and the sender
    std::uint32_t started = 0;

    Request start(const Flow& flow, std::span<std::byte> bytes);
    static bool test(Request& request, const Flow& flow, std::size_t bytes);
  };

  struct Peer {
    ucp_ep_h endpoint = nullptr;
    ucs_status_t failure = UCS_OK;  ///< written by the endpoint's error handler
    std::map<Transfer::Kind, Lane<Port>> lanes = {};
  };

  void start(std::shared_ptr<Flow> flow) override;
  bool advance() override;

  [[nodiscard]] Peer& connect(int rank);
  /// Returns whether all requests completed in time.
  bool await(const std::vector<void*>& requests, Clock::duration limit);
  /// Returns false if a peer may still write to a buffer.
  bool cancel_receives();
  void close_endpoints();

  int own_rank_;
  std::size_t segment_bytes_;
  ucp_worker_h worker_ = nullptr;
  std::uint64_t key_ = 0;
  std::map<int, UcxAddress> addresses_;
  std::map<int, Peer> peers_;
  std::set<int> busy_;  // the peers that have flows
  bool has_moved_ = false;
};

}  // namespace weightcast::transport
