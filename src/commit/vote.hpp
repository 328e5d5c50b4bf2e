// Whether a phase's answers allow the next phase.
#pragma once

#include <map>
#include <optional>

#include "commit/messages.hpp"

namespace weightcast::commit {

using Answers = std::map<int, Answer>;

/// Calls `use(rank, reply)` for each answer that has a reply of that type, in the order of ranks.
template <typename Wanted>
void for_each_reply(const Answers& answers, const auto& use) {
  for (const auto& [rank, answer] : answers) {
    if (const auto* reply = std::get_if<Wanted>(&answer.reply)) {
      use(rank, *reply);
    }
  }
}

/// Blames the ranks that answered no. A confirmed member's reason is preferred to a provisional
/// member's.
[[nodiscard]] std::optional<Diagnosis> find_refusal(const Answers& answers,
                                                    const membership::MemberList& members);

/// Blames the ranks whose checksums are not those of their sources.
[[nodiscard]] std::optional<Diagnosis> find_damage(const Answers& answers, const View& view);

}  // namespace weightcast::commit
