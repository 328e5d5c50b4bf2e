#include "membership/view.hpp"

#include <xxhash.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "membership/compression.hpp"

namespace weightcast::membership {

std::string Seat::name() const {
  return engine ? text("rank ", rank, " of engine ", *engine) : text("trainer rank ", rank);
}

std::optional<std::string> Seat::flaw() const {
  if (size < 1 || size > kMaxRanks) {
    return text(name(), " gives a size of ", size, "; it must be from 1 to ", kMaxRanks);
  }
  if (rank < 0 || rank >= size) {
    return text("there is no ", name(), " at a size of ", size, "; ranks count from 0");
  }
  if (engine && *engine < 0) {
    return text("there is no engine ", *engine, "; an engine's number is 0 or more");
  }
  if (!engine && engines < 0) {
    return text(name(), " gives engines = ", engines, "; it must be 0 or more");
  }
  return std::nullopt;
}

void View::add(int rank, Member member, const std::optional<Bytes>& offers,
               const std::optional<Bytes>& wants) {
  const auto keep = [&](const std::optional<Bytes>& packed) -> std::optional<ManifestId> {
    if (!packed) {
      return std::nullopt;
    }
    return manifests.try_emplace(XXH3_64bits(packed->data(), packed->size()), *packed).first->first;
  };
  member.offers = keep(offers);
  member.wants = keep(wants);
  member.engine_number = wants ? member.engine_number : std::nullopt;
  member.engine =
      wants ? std::optional(find_engine(member.engine_number).value_or(rank)) : std::nullopt;
  members[rank] = std::move(member);
}

void View::merge(const View& other) {
  members.insert(other.members.begin(), other.members.end());
  manifests.insert(other.manifests.begin(), other.manifests.end());
}

void View::remove(const std::vector<int>& ranks) {
  for (const int rank : ranks) {
    members.erase(rank);
  }
  std::set<std::optional<ManifestId>> used;
  for (const auto& [rank, member] : members) {
    used.insert({member.offers, member.wants});
  }
  std::erase_if(manifests, [&](const auto& it) { return !used.contains(it.first); });
}

std::vector<int> View::ranks() const {
  const auto all = std::views::keys(members);
  return {all.begin(), all.end()};
}

std::vector<int> View::ranks_of(int engine) const {
  std::vector<int> own;
  for (const auto& [rank, member] : members) {
    if (member.engine == engine) {
      own.push_back(rank);
    }
  }
  return own;
}

std::optional<int> View::find_engine(std::optional<int> number) const {
  // An engine's ranks are usually the last that were added.
  for (const auto& [rank, member] : std::views::reverse(members)) {
    if (number && member.engine_number == number) {
      return member.engine;
    }
  }
  return std::nullopt;
}

int View::count_engines() const {
  return static_cast<int>(
      std::ranges::count_if(members, [](const auto& it) { return it.second.engine == it.first; }));
}

std::string View::name(int rank) const {
  return has(rank) ? text("rank ", rank, " on ", members.at(rank).host) : text("rank ", rank);
}

Bytes pack_view(const View& view) { return compress(encode(view)); }

View unpack_view(const Bytes& packed) {
  // Lists by rank are as long as the highest rank, which counts those that came and went.
  constexpr int kRankNumbers = 4 * kMaxRanks;
  auto view = decode<View>(decompress(packed));
  const auto is_known = [&](std::optional<ManifestId> id) {
    return !id || view.manifests.contains(*id);
  };
  const auto is_sound = [&](const auto& entry) {
    const auto& [rank, member] = entry;
    return rank >= 0 && rank < kRankNumbers && is_known(member.offers) && is_known(member.wants) &&
           member.engine.has_value() == member.wants.has_value() &&
           view.has(member.engine.value_or(rank));
  };
  if (view.members.empty() || !std::ranges::all_of(view.members, is_sound)) {
    throw Failure("the list of the job's ranks is malformed; check that all ranks run one release");
  }
  return view;
}

}  // namespace weightcast::membership
