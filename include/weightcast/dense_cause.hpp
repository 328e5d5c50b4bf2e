// The reasons for which an update with `Options::delta` sends bytes whole.
#pragma once

#include <cstdint>
#include <iosfwd>

namespace weightcast {

enum class DenseCause : std::uint8_t {
  // With these four, the update has no base to compare with.
  first_update,   ///< the trainer has yet to complete an update
  new_plan,       ///< the job's members, or the tensors in `only`, have changed
  after_failure,  ///< the last attempt failed
  weights_lost,   ///< an engine has dropped its weights, as in `sleep(2)`
  // With these three, an engine cannot read back the bytes that arrived.
  quantised,  ///< it quantises the floats that arrive, since no trainer rank can
  layout,     ///< its layout cannot invert, as when it post-processes a layer
  cast,       ///< it casts on arrival

  many_changes,  ///< a bucket's patch would be more than half its size
};

std::ostream& operator<<(std::ostream& out, DenseCause cause);  ///< `first_update`

}  // namespace weightcast
