// The job of `update/four_layers.hpp` in staged mode, to which a test can add tensors.
#pragma once

#include "update/four_layers.hpp"

namespace weightcast::test {

class Staging : public FourLayers {
 protected:
  Staging() : FourLayers(Mode::staged) {}

  /// Both ends gain a tensor that the engine keeps in `runtime`.
  void add(const LocalTensor& tensor, const Tensors& runtime,
           const std::shared_ptr<const Layout>& layout = plain_layout()) {
    if (rank() == 0) {
      peer.offer(tensor);
    } else {
      peer.rollout->parameters.push_back({tensor.spec.name, {tensor}, runtime, layout});
    }
  }
};

}  // namespace weightcast::test
