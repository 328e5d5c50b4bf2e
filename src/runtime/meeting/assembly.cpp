#include "runtime/meeting/assembly.hpp"

#include <xxhash.h>

#include <algorithm>
#include <map>
#include <variant>

#include "base/text.hpp"
#include "control/all_gather.hpp"
#include "weightcast/error.hpp"

namespace weightcast::runtime {
namespace {

/// The only form that all builds must share: only equal ones can read the rest.
struct Stamped {
  BuildId build = 0;
  Bytes content;
};
auto fields(Is<Stamped> auto& it) { return std::tie(it.build, it.content); }

using Result = std::variant<Bytes, commit::Fault>;

Bytes digest_of(const Bytes& bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return encode(std::vector<std::uint64_t>{hash.high64, hash.low64});
}

}  // namespace

Assembly::Assembly(std::unique_ptr<control::Channel> channel, int rank, int size, Seconds patience,
                   InterruptCheck interrupts, BuildId build)
    : channel_(std::move(channel)),
      rank_(rank),
      size_(size),
      patience_(patience),
      interrupts_(std::move(interrupts)),
      build_(build) {}

std::vector<Bytes> Assembly::together(std::string_view doing, const std::function<Bytes()>& work) {
  Result own;
  try {
    own = work();
  } catch (const std::exception&) {
    own = commit::current_fault(rank_, doing);
  }

  const auto stamp = [&](const Result& result) { return encode(Stamped{build_, encode(result)}); };
  const auto objection = [&]() -> std::optional<Bytes> {
    try {
      interrupts_.look();
      return std::nullopt;
    } catch (const HookError&) {
      return stamp(commit::current_fault(rank_, doing));
    }
  };
  const auto obituary = [&](int dead) {
    return stamp(commit::Fault{commit::Fault::Kind::lost, dead,
                               text("rank ", dead, " has left or died before all had made their ",
                                    "Broadcasters; see its log, and start the job again")});
  };
  try {
    std::vector<Bytes> parts =
        control::all_gather(*channel_, rank_, size_, stamp(own), patience_, {objection, obituary});
    const BuildId expected = decode<Stamped>(parts.front()).build;
    for (int rank = 0; rank < size_; ++rank) {
      auto [build, content] = decode<Stamped>(parts[rank]);
      if (build != expected) {
        throw PlanError(different_builds("rank 0", expected, text("rank ", rank), build));
      }
      parts[rank] = std::move(content);
    }
    std::vector<commit::Fault> faults;
    for (Bytes& part : parts) {
      auto result = decode<Result>(part);
      if (auto* fault = std::get_if<commit::Fault>(&result)) {
        faults.push_back(std::move(*fault));
      } else {
        part = std::get<Bytes>(std::move(result));
      }
    }
    if (!faults.empty()) {
      // Timeouts sort last: they follow from another rank's failure, if there is one.
      raise(std::ranges::min(faults, {}, &commit::Fault::kind));
    }
    return parts;
  } catch (const Failure&) {
    raise(commit::current_fault(rank_, doing));
  }
}

std::vector<Replicas> Assembly::share(
    const std::function<std::optional<plan::Manifest>()>& describe) {
  Bytes own;
  const std::vector<Bytes> digests = together("describing its tensors", [&] {
    const std::optional<plan::Manifest> manifest = describe();
    return manifest ? digest_of(own = encode(*manifest)) : Bytes();
  });
  std::map<Bytes, int> first_with;
  std::map<int, std::vector<int>> groups;
  for (int rank = 0; rank < size_; ++rank) {
    if (!digests[rank].empty()) {
      groups[first_with.emplace(digests[rank], rank).first->second].push_back(rank);
    }
  }

  const std::vector<Bytes> manifests = together(
      "sharing manifests", [&] { return groups.contains(rank_) ? std::move(own) : Bytes(); });
  std::vector<Replicas> replicas;
  replicas.reserve(groups.size());
  for (auto& [first, ranks] : groups) {
    replicas.push_back({decode<plan::Manifest>(manifests[first]), std::move(ranks)});
  }
  return replicas;
}

}  // namespace weightcast::runtime
