#include "commit/vote.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace weightcast::commit {

std::optional<Diagnosis> find_refusal(const Answers& answers, const Membership& membership) {
  std::optional<Diagnosis> diagnosis;
  for (const auto& [rank, answer] : answers) {
    if (!answer.fault) {
      continue;
    }
    // A trainer rank finds the values that an engine's dtype cannot hold.
    const bool is_for_another =
        answer.fault->kind == Fault::Kind::weights && membership.team().has(answer.fault->rank);
    const int culprit = is_for_another ? answer.fault->rank : rank;
    if (!membership.is_on_probation(culprit)) {
      return Diagnosis{*answer.fault, {culprit}};
    }
    diagnosis = diagnosis.value_or(Diagnosis{*answer.fault});
    diagnosis->culprits.push_back(culprit);
  }
  return diagnosis;
}

std::optional<Diagnosis> find_damage(const Answers& answers, const Team& team) {
  std::map<std::pair<std::uint32_t, int>, std::uint64_t> sent;
  for (const auto& [rank, answer] : answers) {
    for (const Checksum& checksum : answer.checksums) {
      if (checksum.at_source) {
        sent[{checksum.route, rank}] = checksum.digest;
      }
    }
  }

  Diagnosis diagnosis;
  std::vector<std::string> findings;
  for (const auto& [rank, answer] : answers) {
    const auto damaged = std::ranges::find_if(answer.checksums, [&](const Checksum& checksum) {
      const auto original = sent.find({checksum.route, checksum.source});
      return original == sent.end() || original->second != checksum.digest;
    });
    if (damaged != answer.checksums.end()) {
      diagnosis.culprits.push_back(rank);
      findings.push_back(text(team.name(rank), " from ", team.name(damaged->source)));
    }
  }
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
