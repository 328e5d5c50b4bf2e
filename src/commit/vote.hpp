// Whether a phase's answers allow the next.
#pragma once

#include <map>
#include <optional>

#include "commit/membership.hpp"
#include "commit/messages.hpp"

namespace weightcast::commit {

using Answers = std::map<int, Answer>;

/// Against the ranks that said no. A veteran's reason comes before a newcomer's.
[[nodiscard]] std::optional<Diagnosis> find_refusal(const Answers& answers,
                                                    const Membership& membership);

/// Against the ranks whose checksums are not their sources'.
[[nodiscard]] std::optional<Diagnosis> find_damage(const Answers& answers, const Team& team);

}  // namespace weightcast::commit
