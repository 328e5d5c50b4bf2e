// What one rank offers or wants. Replicas have equal manifests.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "plan/encoding.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::plan {

using Index = std::uint32_t;

struct Manifest {
  /// A trainer's shard, or a part of an engine's parameter.
  struct Entry {
    TensorSpec tensor;
    Box box;
    Index parameter = 0;  ///< on the rollout side
    bool exempt = false;  ///< ignored by a trainer, or frozen by an engine

    bool operator==(const Entry&) const = default;
  };
  struct Parameter {
    std::string name;
    std::int64_t open_bytes = 0;  ///< extra memory from restore until post-process
    bool invertible = true;
    bool patchable = false;  ///< it can give back the very bytes that arrived, for a delta
    /// If a trainer may quantise it, in blocks that start at each entry's corner.
    std::optional<Encoding> encoding = std::nullopt;
    std::int64_t encoded_open_bytes = 0;  ///< in place of `open_bytes`, if one does

    bool operator==(const Parameter&) const = default;
  };

  std::vector<Entry> entries;
  std::vector<Parameter> parameters = {};
  bool streamed = false;  ///< the trainer makes the entries one after another, and cannot keep all
  std::string config = {};  ///< a trainer's

  bool operator==(const Manifest&) const = default;
};

auto fields(Is<Manifest::Entry> auto& entry) {
  return std::tie(entry.tensor, entry.box, entry.parameter, entry.exempt);
}
auto fields(Is<Manifest::Parameter> auto& parameter) {
  return std::tie(parameter.name, parameter.open_bytes, parameter.invertible, parameter.patchable,
                  parameter.encoding, parameter.encoded_open_bytes);
}
auto fields(Is<Manifest> auto& manifest) {
  return std::tie(manifest.entries, manifest.parameters, manifest.streamed, manifest.config);
}

}  // namespace weightcast::plan
