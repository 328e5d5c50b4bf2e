#include "update/assembly.hpp"

#include <xxhash.h>

#include <algorithm>
#include <map>
#include <variant>

#include "base/text.hpp"
#include "control/all_gather.hpp"
#include "weightcast/error.hpp"

namespace weightcast::update {
namespace {

using protocol::Hello;

/// The only form that all releases must share: the version says how to read the rest.
struct Stamped {
  std::uint32_t protocol_version = 0;
  Bytes content;
};
auto fields(Is<Stamped> auto& it) { return std::tie(it.protocol_version, it.content); }

using Result = std::variant<Bytes, protocol::Fault>;

std::string digest_of(const Bytes& bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return text(std::hex, hash.high64, '-', hash.low64);
}

/// The ranks with each distinct manifest of one role, by the lowest of them.
std::map<int, std::vector<int>> replicas(const std::vector<Hello>& hellos,
                                         std::optional<std::string> Hello::* digest) {
  std::map<std::string, int> first_with;
  std::map<int, std::vector<int>> groups;
  for (int rank = 0; rank < std::ssize(hellos); ++rank) {
    if (const std::optional<std::string>& own = hellos[rank].*digest) {
      groups[first_with.emplace(*own, rank).first->second].push_back(rank);
    }
  }
  return groups;
}

}  // namespace

Assembly::Assembly(std::unique_ptr<control::Channel> channel, int rank, int size, Seconds patience,
                   std::uint32_t protocol_version)
    : channel_(std::move(channel)),
      rank_(rank),
      size_(size),
      patience_(patience),
      protocol_version_(protocol_version) {}

std::vector<Bytes> Assembly::together(std::string_view doing, const std::function<Bytes()>& work) {
  Result own;
  try {
    own = work();
  } catch (const std::exception&) {
    own = protocol::current_fault(rank_, doing);
  }

  try {
    std::vector<Bytes> parts = control::all_gather(
        *channel_, rank_, size_, encode(Stamped{protocol_version_, encode(own)}), patience_);
    const std::uint32_t expected = decode<Stamped>(parts.front()).protocol_version;
    for (int rank = 0; rank < size_; ++rank) {
      auto [version, content] = decode<Stamped>(parts[rank]);
      if (version != expected) {
        throw PlanError(text("rank 0 speaks protocol ", expected, " but rank ", rank, " speaks ",
                             version, "; install one release of weightcast everywhere"));
      }
      parts[rank] = std::move(content);
    }
    std::vector<protocol::Fault> faults;
    for (Bytes& part : parts) {
      auto result = decode<Result>(part);
      if (auto* fault = std::get_if<protocol::Fault>(&result)) {
        faults.push_back(std::move(*fault));
      } else {
        part = std::get<Bytes>(std::move(result));
      }
    }
    if (!faults.empty()) {
      // Timeouts sort last: they follow from another rank's failure, if there is one.
      raise(std::ranges::min(faults, {}, &protocol::Fault::kind));
    }
    return parts;
  } catch (const Failure&) {
    raise(protocol::current_fault(rank_, doing));
  }
}

std::vector<Hello> Assembly::meet(const std::function<Introduction()>& introduce) {
  const auto greet = [&] {
    auto [hello, trainer, rollout] = introduce();
    if (trainer) {
      hello.trainer = digest_of(trainer_manifest_ = encode(*trainer));
    }
    if (rollout) {
      hello.rollout = digest_of(rollout_manifest_ = encode(*rollout));
    }
    return encode(hello);
  };
  for (const Bytes& hello : together("describing its tensors", greet)) {
    hellos_.push_back(decode<Hello>(hello));
  }
  return hellos_;
}

plan::Roster Assembly::share_manifests(const protocol::Team& team) {
  plan::Roster roster(protocol::number_nodes(hellos_), team.engines);
  const auto share = [&](plan::Side side, std::optional<std::string> Hello::* digest, Bytes& own) {
    const std::map<int, std::vector<int>> groups = replicas(hellos_, digest);
    const std::vector<Bytes> manifests = together(
        "sharing manifests", [&] { return groups.contains(rank_) ? std::move(own) : Bytes(); });
    for (const auto& [first, ranks] : groups) {
      roster.add(side, decode<plan::Manifest>(manifests[first]), ranks);
    }
  };
  // Tensors travel in the order first named, so the engines' parameters fill one after another.
  share(plan::Side::rollout, &Hello::rollout, rollout_manifest_);
  share(plan::Side::trainer, &Hello::trainer, trainer_manifest_);
  return roster;
}

}  // namespace weightcast::update
