#include "commit/vote.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"

namespace weightcast::commit {

std::optional<Diagnosis> find_refusal(const Answers& answers,
                                      const membership::MemberList& members) {
  std::optional<Diagnosis> diagnosis;
  for (const auto& [rank, answer] : answers) {
    if (!answer.fault) {
      continue;
    }
    // A trainer rank may blame an engine, when it finds values that the engine's dtype cannot hold.
    const bool is_for_another =
        answer.fault->kind == Fault::Kind::weights && members.view().has(answer.fault->rank);
    const int culprit = is_for_another ? answer.fault->rank : rank;
    if (!members.is_provisional(culprit)) {
      return Diagnosis{*answer.fault, {culprit}};
    }
    diagnosis = diagnosis.value_or(Diagnosis{*answer.fault});
    diagnosis->culprits.push_back(culprit);
  }
  return diagnosis;
}

std::optional<Diagnosis> find_damage(const Answers& answers, const View& view) {
  std::unordered_map<RouteKey, std::uint64_t> sent;
  for_each_reply<Transferred>(answers, [&](int rank, const Transferred& reply) {
    for (const Checksum& checksum : reply.checksums.packed) {
      sent[route_key(checksum.route, rank)] = checksum.digest;
    }
  });

  Diagnosis diagnosis;
  std::vector<std::string> findings;
  // Replicas mostly have equal lists, which are quicker to compare than to look up.
  std::map<std::optional<membership::ManifestId>, const std::vector<Checksum>*> by_manifest;
  for_each_reply<Transferred>(answers, [&](int rank, const Transferred& reply) {
    const std::vector<Checksum>& arrived = reply.checksums.arrived;
    const std::vector<Checksum>*& verified = by_manifest[view.members.at(rank).wants];
    if (verified != nullptr && *verified == arrived) {
      return;
    }
    const auto damaged = std::ranges::find_if(arrived, [&](const Checksum& checksum) {
      const auto original = sent.find(route_key(checksum.route, checksum.source));
      return original == sent.end() || original->second != checksum.digest;
    });
    if (damaged == arrived.end()) {
      verified = &arrived;
    } else {
      diagnosis.culprits.push_back(rank);
      findings.push_back(text(view.name(rank), " from ", view.name(damaged->source)));
    }
  });
  if (findings.empty()) {
    return std::nullopt;
  }
  diagnosis.fault = {
      Fault::Kind::checksum, diagnosis.culprits.front(),
      text("damaged buckets reached ", abridged(findings),
           "; update again, and if it recurs check those hosts, and the ones that relay "
           "between them")};
  return diagnosis;
}

}  // namespace weightcast::commit
