#include "plan/probes.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "base/mix.hpp"
#include "base/tensor.hpp"
#include "plan/boxes.hpp"

namespace weightcast::plan {
namespace {

/// What the trainer holds of a box of one tensor.
struct Region {
  const Roster::Tensor* tensor;
  Box box;
};

/// Cuts regions of equal extent into the same cells, none of which crosses a shard's edge. The
/// callback gets each cell, relative to the regions' origins, and the offers that hold it in each.
void cut_by_offers(const Roster& roster, const std::vector<Region>& regions, const auto& visit) {
  std::vector<Box> shares;
  std::vector<std::pair<std::size_t, ShardRef>> owners;
  for (std::size_t index = 0; index < regions.size(); ++index) {
    const auto& [tensor, box] = regions[index];
    for (const ShardRef& offer : tensor->offers) {
      if (const std::optional<Box> share = intersection(box, roster.box(offer.box))) {
        shares.push_back(relative_to(box, *share));
        owners.emplace_back(index, offer);
      }
    }
  }
  overlay(shares, [&](const Box& cell, std::span<const Index> inside) {
    std::vector<std::vector<ShardRef>> offers(regions.size());
    for (const Index share : inside) {
      offers[owners[share].first].push_back(owners[share].second);
    }
    visit(cell, offers);
  });
}

class ProbeFinder {
 public:
  ProbeFinder(const Roster& roster, const Plan& plan, Index group, int rank)
      : roster_(roster), plan_(plan), group_(group), rank_(rank) {}

  std::vector<Probe> run(const RankSchedule& schedule) && {
    for (const BucketOp& op : schedule.ops) {
      Index chunk = plan_.contents[plan_.buckets[op.bucket].contents].first_chunk;
      for (const Copy& copy : op.packs) {
        if (const auto& quantised = plan_.pieces[plan_.chunks[chunk].piece].quantised) {
          for (const Roster::Feed& read : roster_.partners(roster_.feeds()[quantised->feed])) {
            quantised_.insert(read.tensor);
          }
        }
        packed_keys_[chunk++] += key_of(op, copy);
      }
    }
    std::vector<bool> is_sent(roster_.tensors().size());
    for (Index chunk = 0; chunk < plan_.chunks.size(); ++chunk) {
      is_sent[plan_.pieces[plan_.chunks[chunk].piece].tensor] = true;
      probe_chunk(chunk);
    }
    for (Index tie = 0; tie < roster_.ties().size(); ++tie) {
      probe_tie(tie, is_sent);
    }
    std::ranges::stable_sort(probes_, {}, [](const Probe& it) { return it.copy.entry; });
    return std::move(probes_);
  }

 private:
  void probe_chunk(Index index) {
    const Chunk& chunk = plan_.chunks[index];
    const Piece& piece = plan_.pieces[chunk.piece];
    const auto offers = plan_.offers(piece);
    const auto own = std::ranges::find(offers, group_, &ShardRef::group);
    if (own == offers.end()) {
      return;
    }
    if (!piece.quantised) {
      Probe& probe = add_sent(copy_of(roster_, plan_, chunk, *own), piece, chunk.piece);
      const auto packed = packed_keys_.find(index);
      probe.packed_key = packed == packed_keys_.end() ? 0 : packed->second;
    } else if (chunk.first == 0) {
      const Roster::Feed& feed = roster_.feeds()[piece.quantised->feed];
      std::uint64_t place = chunk.piece;
      for (const Roster::Feed& read : roster_.partners(feed)) {
        Piece floats = piece;
        floats.tensor = read.tensor;
        const Box& box = plan_.boxes[piece.box];
        const Shape& shape = roster_.tensors()[read.tensor].spec.shape;
        probe_quantised(floats, &read == &feed ? box : matrices_at(box, shape), place);
      }
    }
  }

  /// Many pieces may come from one box of floats, which may span several of a rank's shards.
  void probe_quantised(const Piece& piece, const Box& box, std::uint64_t& place) {
    place = mix(place + 1);
    if (!probed_.emplace(piece.tensor, boxes_.intern(box), replicas_of(roster_, plan_, piece))
             .second) {
      return;
    }
    const Region region{&roster_.tensors()[piece.tensor], box};
    std::uint64_t cells = mix(place);
    cut_by_offers(roster_, {region}, [&](const Box& cell, const auto& offers) {
      const ShardRef& own = *std::ranges::find(offers.front(), group_, &ShardRef::group);
      add_sent(whole_copy(region, cell, own), piece, ++cells).is_quantised =
          quantised_.contains(piece.tensor);
    });
  }

  /// `place` identifies the copy's box, and is the same on all replicas.
  Probe& add_sent(const Copy& copy, const Piece& piece, std::uint64_t place) {
    const Roster::Tensor& tensor = roster_.tensors()[piece.tensor];
    Probe& probe =
        probes_.emplace_back(Probe{copy, piece.unrounded ? DType::float32 : tensor.spec.dtype});
    probe.must_be_finite = !tensor.feeds.empty();
    if (tensor.narrowest && !piece.unrounded) {
      probe.kept = tensor.narrowest;
      probe.narrowed_by = tensor.narrowed_by;
    }
    if (const std::optional<ReplicaSet> replicas = replicas_of(roster_, plan_, piece)) {
      probe.replicas = *replicas;
      probe.replica_key = mix(place + 1) | 1U;
      probe.is_pinned = roster_.is_pinned(*replicas);
    }
    return probe;
  }

  /// Only the lowest rank that holds a cell probes it, since engines get that rank's values.
  void probe_tie(Index index, const std::vector<bool>& is_sent) {
    std::vector<Region> regions;
    bool is_written = false;
    for (const Manifest::Tie::End& end : roster_.ties()[index].ends) {
      const std::optional<Index> tensor = roster_.find_tensor(end.name);
      if (!tensor || roster_.tensors()[*tensor].spec.shape != end.shape) {
        return;  // the engine has frozen a name that the trainer lacks
      }
      regions.push_back({&roster_.tensors()[*tensor], end.box});
      is_written |= is_sent[*tensor];
    }
    if (!is_written) {
      return;
    }
    const Roster::Tensor& one = *regions[0].tensor;
    const Roster::Tensor& other = *regions[1].tensor;
    const bool unrounded =
        is_wide_float(one.spec.dtype) && is_wide_float(other.spec.dtype) &&
        (one.spec.dtype != other.spec.dtype || !one.unrounded.empty() || !other.unrounded.empty());
    std::uint64_t cells = std::uint64_t{index} << 32U;
    cut_by_offers(roster_, regions, [&](const Box& cell, const auto& offers) {
      const std::uint64_t key = mix(++cells) | 1U;
      for (std::size_t end = 0; end < 2 && !offers[0].empty() && !offers[1].empty(); ++end) {
        const ShardRef first = std::ranges::min(
            offers[end], {}, [&](const ShardRef& it) { return roster_.first_rank(it.group); });
        if (roster_.first_rank(first.group) == rank_) {
          Probe probe{whole_copy(regions[end], cell, first)};
          probe.copy.unrounded = unrounded;
          probe.tie = index;
          probe.tie_key = end == 0 ? key : -key;
          probes_.push_back(probe);
        }
      }
    });
  }

  [[nodiscard]] Copy whole_copy(const Region& region, const Box& cell,
                                const ShardRef& offer) const {
    const Box box = relative_to(roster_.box(offer.box), placed_in(region.box, cell));
    return {offer.entry, box, 0, cell.extent.elements(), 0};
  }

  const Roster& roster_;
  const Plan& plan_;
  Index group_;
  int rank_;
  std::map<Index, std::uint64_t> packed_keys_;  // by chunk
  std::set<Index> quantised_;                   // the tensors that this rank quantises
  Interner<Box> boxes_;
  std::set<std::tuple<Index, Index, std::optional<ReplicaSet>>> probed_;  // tensors and boxes
  std::vector<Probe> probes_;
};

}  // namespace

std::vector<Probe> find_probes(const Roster& roster, const Plan& plan, const RankSchedule& schedule,
                               int rank) {
  const std::optional<Index> group = roster.group_of(Side::trainer, rank);
  return group ? ProbeFinder(roster, plan, *group, rank).run(schedule) : std::vector<Probe>();
}

}  // namespace weightcast::plan
