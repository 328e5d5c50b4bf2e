// Which process gets which seat, as pure functions.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "membership/view.hpp"

namespace weightcast::membership {

/// Grows in the order in which processes come.
using ApplicantId = std::uint64_t;
using Applicants = std::map<ApplicantId, Member>;

struct Seating {
  /// In the order of their ranks in the World: the trainer's, and then each engine's by its number.
  std::vector<ApplicantId> order;
  /// Why these applicants can never make a World, whoever else comes.
  std::optional<std::string> conflict = std::nullopt;
  std::vector<std::string> absent = {};
};

/// Trainer rank 0 is among the applicants. An elastic World takes only as many engines as it waits
/// for, the complete ones first.
[[nodiscard]] Seating arrange(const Applicants& applicants, bool is_elastic);

/// The engines all of whose ranks are among the applicants, by number.
[[nodiscard]] std::vector<std::vector<ApplicantId>> complete_engines(const Applicants& applicants);

/// Of two processes that want one seat in an elastic World, the later one gets it, since a frozen
/// process cannot be told from a slow one. But a process that has just started beats one that comes
/// over from an earlier trainer, because it was started to replace that one.
[[nodiscard]] bool has_precedence(ApplicantId first_id, const Member& first, ApplicantId second_id,
                                  const Member& second);

/// Who must go, and why, now that the applicant `newcomer` has come to an elastic World.
[[nodiscard]] std::map<ApplicantId, std::string> find_displaced(const Applicants& applicants,
                                                                ApplicantId newcomer);

}  // namespace weightcast::membership
