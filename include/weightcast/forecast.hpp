// Predicts what an update would cost. It runs the real planner, with no weights and no other
// process.
#pragma once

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

struct Forecast {
  struct Rank {
    std::int64_t bytes_sent = 0;  ///< as in Report
    std::int64_t bytes_received = 0;
    std::int64_t ring_bytes = 0;
    std::int64_t open_bytes = 0;    ///< the most that one wave restores or quantises
    std::int64_t staged_bytes = 0;  ///< the second copy of staged mode
    std::int64_t delta_bytes = 0;   ///< the copy, in host memory, that deltas are taken against
    std::int64_t nccl_bytes = 0;    ///< NCCL's buffers, if `options.transport` names it

    [[nodiscard]] std::int64_t extra_bytes() const {
      return ring_bytes + open_bytes + staged_bytes + delta_bytes + nccl_bytes;
    }
  };
  /// Only bytes that cross the node's link.
  struct Node {
    std::int64_t bytes_sent = 0;
    std::int64_t bytes_received = 0;
    /// A lower bound, under any routing, on the busier direction of the link: all that the node
    /// wants and lacks, or all that it holds for others. Replicas count equal shares of their
    /// bytes.
    std::int64_t unavoidable_bytes = 0;
  };

  std::vector<Rank> ranks;  ///< the trainer's, then engine 0's, engine 1's, and so on
  std::vector<Node> nodes;
  std::int64_t bucket_bytes = 0;  ///< as given, or as chosen
  std::int64_t buckets = 0;
  std::int64_t rounds = 0;
  std::int64_t waves = 0;
};

/// Consecutive ranks share a node, `ranks_per_node` at a time. Buckets are sized for NCCL if
/// `options.transport` names it, and otherwise for a host transport. No rings are shared.
[[nodiscard]] Forecast forecast(const Model& model, const TrainerSizes& trainer,
                                const RolloutSizes& rollout, const LayoutRule& layouts,
                                int ranks_per_node, const Options& options = {});

}  // namespace weightcast
