#include "transport/backend_driver.hpp"

#include <algorithm>

#include "transport/common.hpp"

namespace weightcast::transport {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

bool is_pairwise(const Transfer& transfer) { return transfer.kind != Transfer::Kind::broadcast; }

at::Tensor on_host(const Transfer& transfer) {
  return at::from_blob(transfer.bytes.data(), {std::ssize(transfer.bytes)}, at::kByte);
}

Work launch(c10d::Backend& backend, const Transfer& transfer, const at::Tensor& tensor) {
  std::vector tensors{tensor};
  if (!is_pairwise(transfer)) {
    return backend.broadcast(tensors, {.rootRank = transfer.peer});
  }
  return transfer.kind == Transfer::Kind::send ? backend.send(tensors, transfer.peer, /*tag=*/0)
                                               : backend.recv(tensors, transfer.peer, /*tag=*/0);
}

/// An order that all ranks share, so that a backend which cannot coalesce does not deadlock: by the
/// pair of ranks, then by the sender, with the broadcasts last.
std::tuple<int, int, int> place_of(const c10d::Backend& backend, const Transfer& transfer) {
  const int rank = backend.getRank();
  if (!is_pairwise(transfer)) {
    return {backend.getSize(), 0, 0};
  }
  return {std::min(rank, transfer.peer), std::max(rank, transfer.peer),
          transfer.kind == Transfer::Kind::send ? rank : transfer.peer};
}

}  // namespace

void run_on_host(c10d::Backend& backend, const Round& round, const AwaitWork& await) {
  std::vector<Work> works;
  for (const Transfer& transfer : round) {
    if (is_pairwise(transfer)) {
      works.push_back(launch(backend, transfer, on_host(transfer)));
    }
  }
  std::ranges::for_each(works, await);
  const int rank = backend.getRank();
  const int size = backend.getSize();
  for (const Transfer& transfer : round) {
    if (is_pairwise(transfer)) {
      continue;
    }
    for (const Transfer& hop :
         link_of_chain(transfer, (rank + size - 1) % size, rank, (rank + 1) % size)) {
      await(launch(backend, hop, on_host(hop)));
    }
  }
}

void run_on_device(c10d::Backend& backend, c10::Device device, Round round,
                   const AwaitWork& await) {
  std::ranges::stable_sort(round, {}, [&](const Transfer& it) { return place_of(backend, it); });
  const auto is_incoming = [&](const Transfer& transfer) {
    return transfer.kind != Transfer::Kind::send && transfer.peer != backend.getRank();
  };
  std::vector<at::Tensor> copies;
  for (const Transfer& transfer : round) {
    copies.push_back(
        at::empty({std::ssize(transfer.bytes)}, at::TensorOptions(at::kByte).device(device)));
    if (!is_incoming(transfer)) {
      copies.back().copy_(on_host(transfer));
    }
  }

  const auto pairwise = static_cast<std::size_t>(std::ranges::count_if(round, is_pairwise));
  const bool coalesce = pairwise > 0 && backend.supportsCoalescing();
  std::vector<Work> works;
  if (coalesce) {
    backend.startCoalescing();
  }
  for (std::size_t i = 0; i < round.size(); ++i) {
    works.push_back(launch(backend, round[i], copies[i]));
    if (coalesce && i + 1 == pairwise) {
      works = {backend.endCoalescing()};  // this one stands for all that came before
    }
  }
  std::ranges::for_each(works, await);
  for (std::size_t i = 0; i < round.size(); ++i) {
    if (is_incoming(round[i])) {
      on_host(round[i]).copy_(copies[i]);
    }
  }
}

}  // namespace weightcast::transport
