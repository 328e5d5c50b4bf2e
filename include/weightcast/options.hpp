// How an update travels.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace weightcast {

/// Names one set of weights, usually by the trainer's step. Versions need not increase.
using Version = std::int64_t;

/// Numbers the trainer's calls, such as `update()`, `check()` and `together()`, from 1.
using Ticket = std::uint64_t;

using Seconds = std::chrono::duration<double>;

enum class Schedule : std::uint8_t {
  /// A bucket passes along the ranks that want it, and enters each node once.
  relay,
  /// A bucket goes to every rank: in NCCL's collective, for fabrics with weak point-to-point, and
  /// over MPI or TCP along one chain.
  broadcast,
};

enum class Mode : std::uint8_t {
  /// Engines pause for the whole transfer, which overwrites their weights.
  in_place,
  /// The new version arrives in a second copy while engines generate, and they pause for one local
  /// copy. A failure before the commit leaves them serving the old version.
  staged,
};

enum class Transport : std::uint8_t {
  /// If every rank has a GPU: NCCL in place, and in staged mode UCX if it joins them by RDMA or
  /// CUDA IPC. Otherwise the World's own: `mpi` or `torch`. Communicators that share a GPU can
  /// deadlock when they run at once, so NCCL overlaps generation or training only if it is asked
  /// for by name.
  automatic,
  mpi,
  nccl,
  /// It launches no kernel, and so may overlap generation and training. It sends from GPU memory if
  /// every rank has a GPU and a UCX with CUDA support.
  ucx,
  /// That of a World over a torch store: TCP sockets, or the backend that the World names.
  torch,
};

/// Every rank must give the same options, except for `join_timeout`, `gpu`, `trace`, `on_wait` and
/// `delta_base_on_gpu`.
struct Options {
  Mode mode = Mode::in_place;
  Schedule schedule = Schedule::relay;
  Transport transport = Transport::automatic;
  /// Ranks that share a GPU under NCCL or UCX read buckets from one another's rings. Under `relay`,
  /// so do ranks without GPUs that share a host.
  bool share_rings = true;
  /// No update commits unless each bucket arrived with the checksum that its source made.
  bool checksums = true;
  /// Sends only the elements that differ from the last committed version, where an engine keeps
  /// what arrives. Each trainer rank keeps a copy of what it sends.
  bool delta = false;

  /// The largest message: 8 bytes to 1 GiB. The result never depends on it. Without it, the plan
  /// chooses one.
  std::optional<std::int64_t> bucket_bytes = std::nullopt;
  /// Buckets that a rank holds at once, being packed, on the wire or being unpacked: 2 to 256.
  int ring_slots = 8;
  /// A rank's memory for parameters that are restored and not yet post-processed. A larger
  /// parameter is opened alone. It also bounds what a trainer rank holds of a stream.
  std::int64_t max_open_bytes = std::int64_t{1} << 30;

  /// An update fails once a rank has been silent for this long, or no rank has made progress.
  Seconds timeout = std::chrono::minutes(2);
  /// How long the constructor waits for the other ranks, which may still be loading.
  Seconds join_timeout = std::chrono::minutes(30);
  /// An update drops an engine that has lost a rank, and finishes on the others, as long as this
  /// many engines are left. If this option is not set, such an update fails.
  std::optional<int> min_engines = std::nullopt;

  /// A file to which the first trainer rank writes a timeline of all ranks, for Perfetto.
  std::string trace = {};

  /// This rank's CUDA device. By default that of its tensors; name it if they are all on the host.
  std::optional<int> gpu = std::nullopt;

  /// Runs about ten times a second on a thread that is inside the Broadcaster. By throwing, it
  /// makes this rank give up, which fails an update on every rank. This is how to honour Ctrl-C.
  std::function<void()> on_wait = {};

  /// With `delta`, a trainer rank on a GPU keeps its copy of the last version there, and not in
  /// pinned host memory. Comparing is then not bound by PCIe. Ranks may differ in this.
  bool delta_base_on_gpu = false;
};

}  // namespace weightcast
