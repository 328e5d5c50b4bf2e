// Which layers each of the trainer's pipeline stages holds.
#pragma once

#include <cstdint>
#include <string_view>

#include "model/catalog.hpp"
#include "model/fusion.hpp"
#include "weightcast/model.hpp"

namespace weightcast::model::megatron {

/// How errors name the side whose sizes are wrong.
inline constexpr std::string_view kSide = "trainer";

/// Megatron lets only the first and the last stage differ from the others, and cuts every stage
/// into `vpp` equal chunks.
class Stages {
 public:
  /// Throws ModelError unless the layers can be shared out in this way. `pp` and `vpp` are
  /// positive.
  Stages(const Catalog& catalog, const TrainerSizes& sizes);

  /// Every stage has its first chunk before any has its second.
  [[nodiscard]] Range layers(int stage, int chunk) const;

 private:
  void share_out(const Catalog& catalog);
  void follow(const Catalog& catalog);

  TrainerSizes sizes_;
  // The number of layers in one virtual chunk of the first stage, and of a middle one. The last
  // stage has the rest of `lap_`.
  std::int64_t first_ = 0;
  std::int64_t middle_ = 0;
  std::int64_t lap_;  // the layers in one virtual chunk of all stages together
};

}  // namespace weightcast::model::megatron
