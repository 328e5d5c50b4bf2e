// Predicts what an update would cost. It runs the real planner, with no weights and no other
// process.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "weightcast/model.hpp"
#include "weightcast/options.hpp"

namespace weightcast {

// Declared as in weightcast/layout.hpp, which is not included because it needs LibTorch.
class Layout;
using LayoutRule = std::function<std::shared_ptr<const Layout>(const std::vector<LocalTensor>&)>;

/// The hardware for which an update's time is predicted. The plan does not depend on it.
struct Network {
  /// The NICs of a node, at most one for each rank. Consecutive ranks share one.
  int nics = 1;
  double nic_bytes_per_second = 400e9 / 8;  ///< of one NIC, each way
  /// What a rank exchanges with the others on its node, each way. The default is what NCCL's eight
  /// channels for a peer are reckoned to carry, which is a quarter of an H100's NVLink.
  double nvlink_bytes_per_second = 112e9;
  Seconds round_cost = std::chrono::microseconds(15);  ///< before each round's bytes move
  /// NCCL sends through the NIC on the receiver's rail, as it does by default. Other transports
  /// always use the sender's own.
  bool pxn = true;
};

struct Forecast {
  struct Rank {
    std::int64_t bytes_sent = 0;  ///< as in Report
    std::int64_t bytes_received = 0;
    std::int64_t ring_bytes = 0;
    std::int64_t open_bytes = 0;    ///< the most that one wave restores or quantises
    std::int64_t staged_bytes = 0;  ///< the second copy of staged mode
    /// The copy that deltas are taken against: in host memory, unless `Options::delta_base_on_gpu`.
    std::int64_t delta_bytes = 0;
    std::int64_t nccl_bytes = 0;  ///< NCCL's buffers, if `options.transport` names it

    [[nodiscard]] std::int64_t extra_bytes() const {
      return ring_bytes + open_bytes + staged_bytes + delta_bytes + nccl_bytes;
    }
  };
  struct Nic {
    std::int64_t bytes_sent = 0;
    std::int64_t bytes_received = 0;
  };
  /// Only bytes that cross the node's link, which is all its NICs together.
  struct Node {
    std::int64_t bytes_sent = 0;
    std::int64_t bytes_received = 0;
    /// A lower bound, under any routing, on the busier direction of the link: all that the node
    /// wants and lacks, or all that it holds for others. Replicas count equal shares of their
    /// bytes.
    std::int64_t unavoidable_bytes = 0;
    std::vector<Nic> nics = {};
  };

  std::vector<Rank> ranks;  ///< the trainer's, then engine 0's, engine 1's, and so on
  std::vector<Node> nodes;
  std::int64_t bucket_bytes = 0;  ///< as given, or as chosen
  std::int64_t buckets = 0;
  std::int64_t rounds = 0;
  std::int64_t waves = 0;
  /// How long the rounds take on the network, as src/plan/timing.hpp simulates them. It counts
  /// nothing for packing, layouts, control messages or connecting.
  double predicted_seconds = 0;
};

/// Consecutive ranks share a node, `ranks_per_node` at a time. The plan is for ranks with GPUs if
/// `options.transport` names a transport for those, and otherwise for hosts. No rings are shared.
[[nodiscard]] Forecast forecast(const Model& model, const TrainerSizes& trainer,
                                const RolloutSizes& rollout, const LayoutRule& layouts,
                                int ranks_per_node, const Options& options = {},
                                const Network& network = {});

}  // namespace weightcast
