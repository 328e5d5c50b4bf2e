// What every rank knows of the others: enough to plan for any team of them.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "commit/hello.hpp"
#include "commit/messages.hpp"
#include "plan/roster.hpp"

namespace weightcast {
constexpr Transport last_enumerator(Transport /*unused*/) { return Transport::torch; }
}  // namespace weightcast

namespace weightcast::runtime {

/// The ranks that have one manifest.
struct Replicas {
  plan::Manifest manifest;
  std::vector<int> ranks;
};

/// What a late rank says of itself.
struct Introduction {
  commit::Hello hello;
  plan::Manifest manifest;
  bool is_returning = false;  ///< it was with an earlier trainer
};

struct Directory {
  Transport transport = Transport::automatic;
  commit::Hellos hellos;
  std::vector<Replicas> trainers;
  std::vector<Replicas> rollouts;  ///< may have no ranks left, since records refer to them
  std::uint32_t records = 0;       ///< that have been applied

  /// The record that adds an engine. It spells out only manifests that are new.
  [[nodiscard]] Bytes record(const std::map<int, Introduction>& engine) const;
  void apply(const Bytes& record);
  /// Applies the records that it lacks, and forgets the ranks that are gone.
  void follow(const commit::Charter& charter);
};

/// Throws PlanError if the manifests contradict one another.
[[nodiscard]] plan::Roster make_roster(const commit::Hellos& hellos,
                                       const std::vector<Replicas>& trainers,
                                       const std::vector<Replicas>& rollouts,
                                       const Options& options, Transport transport);

/// A directory as late ranks get it. Throws PlanError if it comes from another build.
[[nodiscard]] Bytes write_briefing(const Directory& directory);
[[nodiscard]] Directory read_briefing(const Bytes& briefing);

auto fields(Is<Replicas> auto& it) { return std::tie(it.manifest, it.ranks); }
auto fields(Is<Introduction> auto& it) { return std::tie(it.hello, it.manifest, it.is_returning); }

}  // namespace weightcast::runtime
