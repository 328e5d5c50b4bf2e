#include "transport/ucx_worker.hpp"

#include <algorithm>
#include <fstream>

#include "base/log.hpp"
#include "transport/common.hpp"
#include "transport/ucx_context.hpp"

namespace weightcast::transport {
namespace {

/// The segments in flight to or from one peer, which hide the round trip that begins each.
constexpr std::size_t kUcxWindow = 16;
/// Each step of closing takes microseconds, unless it waits for a peer that has stopped.
constexpr std::chrono::milliseconds kUcxClosingStep{100};

using UcxRequest = std::unique_ptr<void, void (*)(void*)>;

/// For the steps of closing, where an error changes nothing.
UcxRequest own_request(ucs_status_ptr_t result) {
  return {UCS_PTR_IS_PTR(result) ? result : nullptr, ucx().ucp_request_free};
}

void check_flow(ucs_status_t status, const Flow& flow) {
  if (status != UCS_OK) {
    check_ucx(status, flow.describe());
  }
}

std::string identify_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

}  // namespace

UcxWorker::Request UcxWorker::Port::start(const Flow& flow, std::span<std::byte> bytes) {
  ucp_request_param_t params{};
  params.memh = UcxContext::get().find_registration(bytes);
  params.op_attr_mask = params.memh != nullptr ? UCP_OP_ATTR_FIELD_MEMH : 0;
  const ucp_tag_t tag = key ^ started++;
  ucs_status_ptr_t result = nullptr;
  if (flow.transfer.kind == Transfer::Kind::receive) {
    params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;  // the request holds the length
    result = ucx().ucp_tag_recv_nbx(worker, bytes.data(), bytes.size(), tag, ~ucp_tag_t{}, &params);
  } else {
    const auto send = flow.started == 0 ? ucx().ucp_tag_send_sync_nbx : ucx().ucp_tag_send_nbx;
    result = send(endpoint, bytes.data(), bytes.size(), tag, &params);
  }
  if (UCS_PTR_IS_ERR(result)) {
    check_flow(UCS_PTR_STATUS(result), flow);
  }
  return own_request(result);
}

bool UcxWorker::Port::test(Request& request, const Flow& flow, std::size_t bytes) {
  if (!request) {
    return true;
  }
  ucp_tag_recv_info_t info{.sender_tag = 0, .length = bytes};
  const ucs_status_t status = flow.transfer.kind == Transfer::Kind::receive
                                  ? ucx().ucp_tag_recv_request_test(request.get(), &info)
                                  : ucx().ucp_request_check_status(request.get());
  if (status == UCS_INPROGRESS) {
    return false;
  }
  check_flow(status, flow);
  check_arrival(flow, info.length, bytes);
  return true;
}

UcxWorker::UcxWorker(const std::vector<int>& members, int rank, std::size_t segment_bytes)
    : FlowConnection(members, rank), own_rank_(rank), segment_bytes_(segment_bytes) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  params.flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK;  // an abort leaves some requests unfinished
  check_ucx(ucx().ucp_worker_create(UcxContext::get().handle(), &params, &worker_),
            "making a worker");
}

UcxWorker::~UcxWorker() { abort(nullptr); }

UcxAddress UcxWorker::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check_ucx(ucx().ucp_worker_query(worker_, &attributes), "asking for its address");
  const auto* first = reinterpret_cast<const std::byte*>(attributes.address);
  UcxAddress address{identify_machine(), Bytes(first, first + attributes.address_length)};
  ucx().ucp_worker_release_address(worker_, attributes.address);
  return address;
}

void UcxWorker::join(std::uint64_t key, std::map<int, UcxAddress> addresses) {
  key_ = key;
  addresses_ = std::move(addresses);
}

/// A rank that only receives makes an endpoint too, which is how it learns of the sender's death.
UcxWorker::Peer& UcxWorker::connect(int rank) {
  Peer& peer = peers_[rank];
  if (peer.endpoint == nullptr) {
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(addresses_.at(rank).worker.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.arg = &peer.failure;
    params.err_handler.cb = [](void* failure, ucp_ep_h /*endpoint*/, ucs_status_t status) {
      *static_cast<ucs_status_t*>(failure) = status;
    };
    check_ucx(ucx().ucp_ep_create(worker_, &params, &peer.endpoint),
              text("connecting to rank ", rank, " (UCX uses TCP only if UCX_TLS names it)"));
  }
  return peer;
}

void UcxWorker::start(std::shared_ptr<Flow> flow) {
  const Transfer transfer = flow->transfer;
  Peer& peer = connect(transfer.peer);
  const int sender = transfer.kind == Transfer::Kind::send ? own_rank_ : transfer.peer;
  const Port port{worker_, peer.endpoint, key_ ^ (static_cast<ucp_tag_t>(sender) << 32U)};
  peer.lanes.try_emplace(transfer.kind, port, segment_bytes_, kUcxWindow)
      .first->second.add(std::move(flow));
  busy_.insert(transfer.peer);
}

bool UcxWorker::advance() {
  bool moved = ucx().ucp_worker_progress(worker_) > 0;
  std::erase_if(busy_, [&](int rank) {
    Peer& peer = peers_.at(rank);
    bool is_idle = true;
    for (auto& [kind, lane] : peer.lanes) {
      moved |= lane.advance();
      // A peer may close once it has done its part, so that is an error only while it has a flow.
      if (const Flow* flow = lane.oldest()) {
        check_flow(peer.failure, *flow);
        is_idle = false;
      }
    }
    return is_idle;
  });
  has_moved_ |= moved;
  return moved;
}

bool UcxWorker::await(const std::vector<void*>& requests, Clock::duration limit) {
  const auto is_running = [](void* request) {
    return request != nullptr && ucx().ucp_request_check_status(request) == UCS_INPROGRESS;
  };
  const Clock::time_point deadline = Clock::now() + limit;
  for (const Backoff backoff; std::ranges::any_of(requests, is_running);) {
    if (Clock::now() >= deadline) {
      return false;
    }
    if (ucx().ucp_worker_progress(worker_) == 0) {
      backoff.pause();
    }
  }
  return true;
}

void UcxWorker::flush() noexcept {
  const ucp_request_param_t params{};
  const Request request = own_request(ucx().ucp_worker_flush_nbx(worker_, &params));
  await({request.get()}, kUcxClosingStep);
}

void UcxWorker::abort(std::shared_ptr<void> lent) noexcept {
  if (worker_ == nullptr) {
    return;
  }
  const UcxLogScope quiet(log::debug);  // UCX warns of each message that was never received
  if (!cancel_receives()) {
    keep_for_ever(lent);
  }
  close_endpoints();
  for (auto& [rank, peer] : peers_) {
    peer.lanes.clear();  // their requests belong to the worker
  }
  ucx().ucp_worker_destroy(std::exchange(worker_, nullptr));
}

/// A receive that has been matched cannot be cancelled, and may have told its sender where to
/// write. Closing the endpoint stops a sender on another machine, but not one that writes through
/// CUDA IPC or `process_vm_writev`.
bool UcxWorker::cancel_receives() {
  std::vector<void*> local;
  for (auto& [rank, peer] : peers_) {
    const auto lane = peer.lanes.find(Transfer::Kind::receive);
    if (lane == peer.lanes.end()) {
      continue;
    }
    for (const auto& segment : lane->second.in_flight()) {
      ucx().ucp_request_cancel(worker_, segment.request.get());
      if (addresses_.at(rank).machine == addresses_.at(own_rank_).machine) {
        local.push_back(segment.request.get());
      }
    }
  }
  return await(local, kUcxClosingStep);
}

void UcxWorker::close_endpoints() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  std::vector<Request> owners;
  std::vector<void*> requests;
  for (auto& [rank, peer] : peers_) {
    if (peer.endpoint != nullptr) {
      owners.push_back(own_request(ucx().ucp_ep_close_nbx(peer.endpoint, &params)));
      requests.push_back(owners.back().get());
    }
  }
  await(requests, kUcxClosingStep);
}

}  // namespace weightcast::transport
