// Which process gets which seat, as pure functions.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "membership/view.hpp"

namespace weightcast::membership {

/// Ids grow in the order in which processes arrive.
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

/// When two processes want one seat in an elastic World, the later one gets it, since a frozen
/// process cannot be told from a slow one. But a newly started process beats one that returns from
/// an earlier trainer, because the new one was started to replace it.
[[nodiscard]] bool has_precedence(ApplicantId first_id, const Member& first, ApplicantId second_id,
                                  const Member& second);

/// Returns the applicants that `newcomer` displaces in an elastic World, each with the reason.
[[nodiscard]] std::map<ApplicantId, std::string> find_displaced(const Applicants& applicants,
                                                                ApplicantId newcomer);

}  // namespace weightcast::membership
