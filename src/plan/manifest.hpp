// A manifest lists the shards that one rank offers or wants. Replicas have equal manifests.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "plan/recipe.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::plan {

using Index = std::uint32_t;

struct Manifest {
  /// A trainer's shard, or a part of an engine's parameter.
  struct Entry {
    TensorSpec tensor;
    Box box;
    Index parameter = 0;                       ///< on the rollout side
    bool exempt = false;                       ///< ignored by a trainer, or frozen by an engine
    std::optional<DType> held = std::nullopt;  ///< the rank's own dtype, if it casts
    bool unrounded = false;  ///< an engine wants it as float32, whatever the trainer declares
    std::optional<Derivation> derivation = std::nullopt;  ///< if an engine wants it quantised
    bool untrained = false;  ///< set if the trainer declares it untrained

    bool operator==(const Entry&) const = default;
  };
  struct Parameter {
    std::string name;
    std::int64_t open_bytes = 0;  ///< its layout's extra memory from restore until post-process
    bool invertible = true;
    /// Why no delta can apply to the parameter. It is empty if the bytes that arrived can be read
    /// back.
    std::optional<DenseCause> dense = DenseCause::layout;

    bool operator==(const Parameter&) const = default;
  };

  /// Two boxes of one extent that land in the same memory of an engine.
  struct Tie {
    struct End {
      std::string name;
      Shape shape;  ///< of the whole tensor
      Box box;

      bool operator==(const End&) const = default;
    };

    std::array<End, 2> ends;

    bool operator==(const Tie&) const = default;
  };

  std::vector<Entry> entries;
  std::vector<Parameter> parameters = {};
  bool streamed = false;  ///< the trainer makes the entries one after another, and cannot keep all
  std::vector<Tie> ties = {};
  std::string config = {};  ///< the trainer's `config`; empty for an engine

  bool operator==(const Manifest&) const = default;
};

auto fields(Is<Manifest::Entry> auto& entry) {
  return std::tie(entry.tensor, entry.box, entry.parameter, entry.exempt, entry.held,
                  entry.unrounded, entry.derivation, entry.untrained);
}
auto fields(Is<Manifest::Parameter> auto& parameter) {
  return std::tie(parameter.name, parameter.open_bytes, parameter.invertible, parameter.dense);
}
auto fields(Is<Manifest::Tie::End> auto& end) { return std::tie(end.name, end.shape, end.box); }
auto fields(Is<Manifest::Tie> auto& tie) { return std::tie(tie.ends[0], tie.ends[1]); }
auto fields(Is<Manifest> auto& manifest) {
  return std::tie(manifest.entries, manifest.parameters, manifest.streamed, manifest.ties,
                  manifest.config);
}

}  // namespace weightcast::plan
