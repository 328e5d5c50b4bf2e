// Takes the floats that no trainer rank can quantise, and quantises them on the engine.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "receiver/feeds.hpp"
#include "receiver/restored_parameter.hpp"

namespace weightcast::layouts {
class GpuQuantiser;
}

namespace weightcast::receiver {

/// Lives while its parameter is restored.
class FeedScratch {
 public:
  /// Allocates the floats of the feeds that the engine quantises, beside the canonical tensors.
  /// `quantisers` has one for each of `feeds`, which must outlive this.
  FeedScratch(std::span<const Feed> feeds, std::span<const plan::Quantiser> quantisers,
              const RestoredParameter& restored, std::optional<int> gpu);

  /// A copy into a feed's floats, or else into the place of one of its crops.
  [[nodiscard]] BoundCopy bind(std::size_t feed, const plan::Copy& copy) const;

  /// Writes the crops of the floats to the canonical tensors, and frees the floats. Throws
  /// UsageError for a NaN or an infinity, unless a `GpuQuantiser::Scope` puts that off.
  void quantise();

 private:
  void quantise_partners(std::size_t first, std::size_t end, layouts::GpuQuantiser& gpu) const;

  std::span<const Feed> feeds_;
  const RestoredParameter* restored_;
  std::vector<std::optional<Binding>> floats_;  // for each feed
};

}  // namespace weightcast::receiver
