#include "plan/verify_plan.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.hpp"
#include "plan/stages.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

/// Each kind of difference, with the first rank to show any.
class Differences {
 public:
  void add(const char* kind, int rank, std::string where) {
    first_rank_ = first_rank_.value_or(rank);
    by_kind_[kind].push_back(std::move(where));
  }

  void throw_if_any() const {
    std::string message;
    for (const auto& [kind, places] : by_kind_) {
      message += text(kind, ": ", abridged(places), ".\n");
    }
    if (first_rank_) {
      throw MismatchError(
          *first_rank_,
          message + "Check before the trainer steps again; a full update fixes the engines.");
    }
  }

 private:
  std::optional<int> first_rank_;
  std::map<std::string, std::vector<std::string>> by_kind_;
};

/// For each group and each of its entries that takes any piece, what `RankDigests::wants` should
/// be.
using Expected = std::vector<std::vector<std::optional<std::uint64_t>>>;

void compare_engines(const Roster& roster, const Roster::Tensor& tensor, const Expected& expected,
                     const std::vector<RankDigests>& all_digests, Differences& differences) {
  for (const ShardRef& want : tensor.wants) {
    if (!expected[want.group][want.entry]) {
      continue;
    }
    for (const int rank : roster.groups()[want.group].ranks) {
      if (all_digests[rank].wants.at(want.entry) != expected[want.group][want.entry]) {
        differences.add("engines differ from the trainer", rank,
                        text(tensor.spec.name, " (on rank ", rank, ")"));
      }
    }
  }
}

}  // namespace

std::uint64_t key_of(const Copy& copy) {
  std::uint64_t key = 1;
  const auto add = [&](std::int64_t index) {
    key = (key + static_cast<std::uint64_t>(index)) * 0x9E3779B97F4A7C15U;
    key ^= key >> 29U;
  };
  std::ranges::for_each(copy.box.offset, add);
  if (copy.quantised) {
    add(copy.quantised->place);
    std::ranges::for_each(copy.quantised->crop.box.offset, add);
  }
  return key | 1U;
}

VerifyPlan::VerifyPlan(const Roster& roster) : roster_(roster) {
  find_pieces(roster, std::nullopt, {}, plan_);
}

Copy VerifyPlan::whole_piece(Index piece, const ShardRef& ref) const {
  const std::int64_t elements = plan_.extent(plan_.pieces[piece]).elements();
  return copy_of(roster_, plan_, {.piece = piece, .first = 0, .count = elements, .offset = 0}, ref);
}

std::vector<Copy> VerifyPlan::copies(Side side, int rank) const {
  const std::optional<Index> group = roster_.group_of(side, rank);
  std::vector<Copy> copies;
  for (Index index = 0; index < plan_.pieces.size(); ++index) {
    const Piece& piece = plan_.pieces[index];
    for (const ShardRef& ref : side == Side::trainer ? plan_.offers(piece) : plan_.wants(piece)) {
      if (ref.group == group) {
        copies.push_back(whole_piece(index, ref));
      }
    }
  }
  return copies;
}

void VerifyPlan::compare(const std::vector<RankDigests>& all_digests) const {
  const std::vector<Roster::Group>& groups = roster_.groups();
  Differences differences;
  std::set<Index> disputed;  // tensors whose replicas disagree, so engines cannot be compared
  std::vector<std::size_t> next_offer(groups.size());
  Expected expected;
  for (const Roster::Group& group : groups) {
    expected.emplace_back(group.side == Side::rollout ? group.entries : 0);
  }

  for (Index index = 0; index < plan_.pieces.size(); ++index) {
    const Piece& piece = plan_.pieces[index];
    const Index first_group = plan_.offers(piece).front().group;
    const int first_rank = groups[first_group].ranks.front();
    const std::uint64_t digest = all_digests[first_rank].offers.at(next_offer[first_group]);
    for (const ShardRef& offer : plan_.offers(piece)) {
      for (const int rank : groups[offer.group].ranks) {
        if (all_digests[rank].offers.at(next_offer[offer.group]) != digest &&
            disputed.insert(piece.tensor).second) {
          differences.add("trainer replicas disagree", rank,
                          text(roster_.tensors()[piece.tensor].spec.name, plan_.boxes[piece.box],
                               " (on ranks ", first_rank, " and ", rank, ")"));
        }
      }
      ++next_offer[offer.group];
    }
    for (const ShardRef& want : plan_.wants(piece)) {
      std::optional<std::uint64_t>& sum = expected[want.group][want.entry];
      sum = sum.value_or(0) + (key_of(whole_piece(index, want)) * digest);
    }
  }

  for (Index index = 0; index < roster_.tensors().size(); ++index) {
    if (!disputed.contains(index)) {
      compare_engines(roster_, roster_.tensors()[index], expected, all_digests, differences);
    }
  }
  for (int rank = 0; rank < roster_.size(); ++rank) {
    for (const std::string& name : all_digests[rank].altered) {
      differences.add("runtime tensors are not as their layout made them", rank,
                      text(name, " (on rank ", rank, ")"));
    }
  }
  differences.throw_if_any();
}

}  // namespace weightcast::plan
