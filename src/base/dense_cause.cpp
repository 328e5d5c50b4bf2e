#include "weightcast/dense_cause.hpp"

#include <array>
#include <ostream>

namespace weightcast {

std::ostream& operator<<(std::ostream& out, DenseCause cause) {
  // In the order of the enumeration.
  constexpr std::array kNames{"first_update", "new_plan", "after_failure", "weights_lost",
                              "quantised",    "layout",   "cast",          "many_changes"};
  return out << kNames.at(static_cast<std::size_t>(cause));
}

}  // namespace weightcast
