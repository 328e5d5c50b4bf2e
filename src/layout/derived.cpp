#include "weightcast/derived.hpp"

#include <memory>

namespace weightcast {

Parameter derived_parameter(Parameter parameter,
                            const std::unordered_map<std::string, Derived>& derived) {
  for (LocalTensor& tensor : parameter.canonical) {
    for (Part& part : tensor.parts) {
      if (const auto found = derived.find(part.tensor.name); found != derived.end()) {
        part.derived = std::make_shared<const Derived>(found->second);
      }
    }
  }
  return parameter;
}

}  // namespace weightcast
