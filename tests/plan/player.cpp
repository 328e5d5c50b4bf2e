#include "plan/player.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "base/text.hpp"
#include "plan/boxes.hpp"

namespace weightcast::test {
namespace {

using plan::Hop;
using plan::Index;
using plan::Manifest;

/// A tensor's name, and a flat index into it.
using Element = std::pair<std::string, std::int64_t>;

/// Element `n` of a copy: its identity, and its flat index within the entry.
std::pair<Element, std::int64_t> locate(const Manifest::Entry& entry, const plan::Copy& copy,
                                        std::int64_t n) {
  Shape index = copy.box.offset;
  for (std::int64_t rest = copy.first + n, dim = std::ssize(index) - 1; dim >= 0; --dim) {
    index[dim] += rest % copy.box.extent[dim];
    rest /= copy.box.extent[dim];
  }
  std::int64_t global = 0;
  std::int64_t local = 0;
  for (std::size_t dim = 0; dim < index.size(); ++dim) {
    global = (global * entry.tensor.shape[dim]) + entry.box.offset[dim] + index[dim];
    local = (local * entry.box.extent[dim]) + index[dim];
  }
  return {{entry.tensor.name, global}, local};
}

std::int64_t size_on_wire(const Manifest::Entry& entry, const plan::Copy& copy) {
  return size_of(copy.quantised ? copy.quantised->coding().dtype() : entry.tensor.dtype);
}

/// The floats, in the entry, that the element at `index` of an output stands for, if the blocks
/// are those of `grid`.
Box block_at(plan::Block step, const Shape& index, const Box& grid) {
  Box block = grid;
  for (std::size_t dim = 0; dim < index.size(); ++dim) {
    const std::array<std::int64_t, 3> sides{step.columns, step.rows, 1};
    const std::int64_t side = sides.at(index.size() - 1 - dim);
    block.offset[dim] += index[dim] * side;
    block.extent[dim] = std::min(side, grid.extent[dim] - (index[dim] * side));
  }
  return block;
}

Shape index_in(const Box& box, std::int64_t n) {
  Shape index = box.offset;
  for (std::int64_t dim = std::ssize(index) - 1; dim >= 0; --dim) {
    index[dim] += n % box.extent[dim];
    n /= box.extent[dim];
  }
  return index;
}

/// Identifies an element of an output by its floats, and by all those under their scale.
Element identify(const Manifest::Entry& entry, plan::Coding coding, const Shape& index,
                 const Box& grid) {
  const plan::Block step = coding.step();
  const plan::Block scaled = coding.encoding.quantisation.block;
  Shape scale = index;
  scale[scale.size() - 2] = plan::rows_of(index) * step.rows / scaled.rows;
  scale[scale.size() - 1] = plan::columns_of(index) * step.columns / scaled.columns;
  const Box placed = plan::placed_in(entry.box, grid);
  return {text(entry.tensor.name, block_at(step, index, placed), block_at(scaled, scale, placed),
               coding.encoding.dtype, coding.encoding.quantisation),
          static_cast<int>(coding.output)};
}

/// A trainer sees only the piece, so its blocks start at the origin of the copy's box.
Element identify(const Manifest::Entry& entry, const plan::Copy& copy, std::int64_t n) {
  return identify(entry, copy.quantised->coding(),
                  index_in(copy.quantised->crop.box, copy.first + n), copy.box);
}

/// One rank. It takes a round at a time and buffers nothing, which is the least that NCCL gives.
class Player {
 public:
  using Contents = std::map<std::int64_t, Element>;  // by offset

  Player(const Scenario& scenario, int rank, plan::RankSchedule own)
      : schedule(std::move(own)),
        slots(schedule.slots),
        offers_(scenario.offers[rank]),
        wants_(scenario.wants[rank]),
        options_(scenario.options),
        streamed_(scenario.streamed),
        rank_(rank),
        owners_(schedule.slots) {}

  [[nodiscard]] bool finished() const { return round_ == schedule.rounds.size(); }

  /// Takes the next step if it can: fills the round's slots, delivers a visit, or ends the round.
  bool advance(std::vector<Player>& players) {
    if (finished() || !pending.empty()) {
      return false;
    }
    if (!begun_) {
      return begun_ = begin_round();
    }
    if (delivered_ == schedule.rounds[round_].ops_begun) {
      ++round_;
      begun_ = false;
      return true;
    }
    const plan::BucketOp& op = schedule.ops[delivered_];
    if (op.lender) {
      Player& lender = players[*op.lender];
      std::deque<Index>& leases = lender.leases_[rank_];
      if (leases.empty()) {
        return false;
      }
      deliver(op, lender.slots[leases.front()]);
      leases.pop_front();
    } else {
      for (const int reader : op.readers) {
        leases_[reader].push_back(op.slot);
      }
      deliver(op, slots[op.slot]);
    }
    ++delivered_;
    return true;
  }

  Contents& contents_of(const Hop& hop) {
    const plan::BucketOp& op = schedule.ops[hop.op];
    EXPECT_EQ(owners_[op.slot], hop.op) << "the slot was taken too early";
    return slots[op.slot];
  }

  void expect_complete() const {
    EXPECT_TRUE(open_.empty());
    for (Index entry = 0; entry < wants_.entries.size(); ++entry) {
      const Manifest::Entry& it = wants_.entries[entry];
      const bool takes_codes = schedule.quantisers[entry] == plan::Quantiser::trainer;
      EXPECT_EQ(schedule.quantisers[entry] != plan::Quantiser::nobody, it.derivation.has_value());
      for (std::int64_t at = 0; at < it.box.extent.elements(); ++at) {
        EXPECT_EQ(writes_.count({entry, at}), takes_codes ? 0 : 1);
      }
      // An engine's blocks start at the origin of its entry.
      std::multiset<Element> wanted;
      for (const plan::Crop& crop :
           takes_codes ? it.derivation->crops : std::vector<plan::Crop>()) {
        for (std::int64_t n = 0; n < crop.box.extent.elements(); ++n) {
          wanted.insert(identify(it, it.derivation->recipe.coding(crop.output),
                                 index_in(crop.box, n), Box::whole(it.box.extent)));
        }
      }
      EXPECT_EQ(codes_.contains(entry) ? codes_.at(entry) : std::multiset<Element>(), wanted);
    }
    EXPECT_EQ(opened_.size() + schedule.bucketless.size(), wants_.parameters.size());
  }

  plan::RankSchedule schedule;
  std::vector<Contents> slots;
  std::deque<Hop> pending;
  std::int64_t most_open_bytes = 0;

 private:
  bool begin_round() {
    const auto ops = std::span(schedule.ops).first(schedule.rounds[round_].ops_begun);
    const auto is_lent = [&](const plan::BucketOp& op) {
      return !op.lender && std::ranges::any_of(leases_, [&](const auto& leases) {
        return std::ranges::count(leases.second, op.slot) > 0;
      });
    };
    if (std::ranges::any_of(ops.subspan(delivered_), is_lent)) {
      return false;
    }
    for (Index index = delivered_; index < ops.size(); ++index) {
      const plan::BucketOp& op = ops[index];
      if (op.lender) {
        continue;
      }
      EXPECT_LE(op.bytes, options_.bucket_bytes);
      EXPECT_EQ(std::exchange(owners_[op.slot], index), op.follows);
      EXPECT_TRUE(!op.follows || schedule.ops[*op.follows].last_round < round_);
      slots[op.slot].clear();
      for (const plan::Copy& copy : op.packs) {
        const Manifest::Entry& entry = offers_.entries[copy.entry];
        if (streamed_) {
          const std::vector<Index>& ends = schedule.stream_ends;
          EXPECT_LT(copy.entry, ends.at(op.wave - 1)) << "it has not been read yet";
          EXPECT_GE(copy.entry, op.wave == 1 ? 0 : ends[op.wave - 2]) << "it was dropped";
        }
        EXPECT_EQ(copy.offset % 16, 0);
        EXPECT_LE(copy.offset + (copy.count * size_on_wire(entry, copy)), op.bytes);
        pack(entry, copy, slots[op.slot]);
      }
    }
    pending.assign(schedule.rounds[round_].hops.begin(), schedule.rounds[round_].hops.end());
    for (const Hop& hop : pending) {
      EXPECT_TRUE(!streamed_ || schedule.ops[hop.op].wave == ops.back().wave);
    }
    return true;
  }

  static void pack(const Manifest::Entry& entry, const plan::Copy& copy, Contents& bucket) {
    for (std::int64_t n = 0; n < copy.count; ++n) {
      bucket[copy.offset + (n * size_on_wire(entry, copy))] =
          copy.quantised ? identify(entry, copy, n) : locate(entry, copy, n).first;
    }
  }

  void unpack_quantised(const plan::Copy& copy, Contents& bucket) {
    const Manifest::Entry& entry = wants_.entries[copy.entry];
    EXPECT_EQ(entry.derivation.value().crops.at(copy.quantised->place).output,
              copy.quantised->crop.output);
    for (std::int64_t n = 0; n < copy.count; ++n) {
      const Element& arrived = bucket[copy.offset + (n * size_on_wire(entry, copy))];
      EXPECT_EQ(arrived, identify(entry, copy, n));
      codes_[copy.entry].insert(arrived);
    }
  }

  [[nodiscard]] std::int64_t open_bytes_of(Index parameter) const {
    std::int64_t bytes = wants_.parameters[parameter].open_bytes;
    for (Index index = 0; const Manifest::Entry& entry : wants_.entries) {
      if (schedule.quantisers[index++] == plan::Quantiser::engine && entry.parameter == parameter) {
        bytes += entry.box.extent.elements() * size_of(entry.derivation->recipe.encoding.dtype);
      }
    }
    return bytes;
  }

  void deliver(const plan::BucketOp& op, Contents& bucket) {
    for (const Index parameter : op.opens) {
      EXPECT_TRUE(opened_.insert(parameter).second) << "restored twice";
      open_.insert(parameter);
    }
    std::int64_t bytes = 0;
    int costly = 0;
    for (const Index parameter : open_) {
      const std::int64_t own = open_bytes_of(parameter);
      bytes += own;
      costly += own > 0 ? 1 : 0;
    }
    EXPECT_TRUE(streamed_ || bytes <= options_.max_open_bytes || costly == 1) << bytes;
    most_open_bytes = std::max(most_open_bytes, bytes);

    for (const plan::Copy& copy : op.unpacks) {
      const Manifest::Entry& entry = wants_.entries[copy.entry];
      EXPECT_TRUE(open_.contains(entry.parameter));
      if (copy.quantised) {
        unpack_quantised(copy, bucket);
        continue;
      }
      for (std::int64_t n = 0; n < copy.count; ++n) {
        const auto [element, local] = locate(entry, copy, n);
        EXPECT_EQ(bucket[copy.offset + (n * size_of(entry.tensor.dtype))], element);
        writes_.emplace(copy.entry, local);
      }
    }
    for (const Index parameter : op.closes) {
      EXPECT_EQ(open_.erase(parameter), 1);
    }
  }

  const Manifest& offers_;
  const Manifest& wants_;
  const Options& options_;
  bool streamed_;
  int rank_;
  std::size_t round_ = 0;
  bool begun_ = false;
  std::map<int, std::deque<Index>> leases_;  // the slots that each reader has yet to read
  Index delivered_ = 0;
  std::vector<std::optional<Index>> owners_;
  std::set<Index> open_;
  std::set<Index> opened_;
  std::multiset<std::pair<Index, std::int64_t>> writes_;
  std::map<Index, std::multiset<Element>> codes_;  // the codes and scales that each entry got
};

/// Completes `from`'s first pending transfer to `to`, if its partner is posted.
bool match_send(std::vector<Player>& players, int from, int to) {
  const auto first = [&](int rank, Hop::Kind kind, int peer) {
    return std::ranges::find_if(players[rank].pending,
                                [&](const Hop& it) { return it.kind == kind && it.peer == peer; });
  };
  const auto send = first(from, Hop::Kind::send, to);
  const auto receive = first(to, Hop::Kind::receive, from);
  if (send == players[from].pending.end() || receive == players[to].pending.end()) {
    return false;
  }
  EXPECT_EQ(players[from].schedule.ops[send->op].bytes,
            players[to].schedule.ops[receive->op].bytes);
  players[to].contents_of(*receive) = players[from].contents_of(*send);
  players[from].pending.erase(send);
  players[to].pending.erase(receive);
  return true;
}

bool match_broadcast(std::vector<Player>& players, const plan::Sharing& sharing) {
  std::vector<Player*> connected;
  for (int rank = 0; rank < std::ssize(players); ++rank) {
    if (sharing.uses_transport(rank)) {
      connected.push_back(&players[rank]);
    }
  }
  if (std::ranges::any_of(connected, [](const Player* it) {
        return it->pending.empty() || it->pending.front().kind != Hop::Kind::broadcast;
      })) {
    return false;
  }
  const int root = connected.front()->pending.front().peer;
  const Player::Contents contents = players[root].contents_of(players[root].pending.front());
  for (Player* player : connected) {
    EXPECT_EQ(player->pending.front().peer, root);
    player->contents_of(player->pending.front()) = contents;
    player->pending.pop_front();
  }
  return true;
}

}  // namespace

std::vector<Played> play(const Scenario& scenario, const plan::Roster& roster,
                         const plan::Plan& plan) {
  std::vector<Player> players;
  players.reserve(roster.size());
  for (int rank = 0; rank < roster.size(); ++rank) {
    players.emplace_back(scenario, rank,
                         make_schedule(roster, plan, rank, scenario.options.ring_slots));
  }
  for (bool moved = true; moved;) {
    moved = match_broadcast(players, scenario.sharing);
    for (int from = 0; from < roster.size(); ++from) {
      moved |= players[from].advance(players);
      for (int to = 0; to < roster.size(); ++to) {
        if (scenario.sharing.uses_transport(from) && scenario.sharing.uses_transport(to)) {
          moved |= match_send(players, from, to);
        }
      }
    }
  }
  std::vector<Played> played;
  for (int rank = 0; rank < roster.size(); ++rank) {
    EXPECT_TRUE(players[rank].finished()) << "rank " << rank << " is deadlocked";
    players[rank].expect_complete();
    EXPECT_LE(players[rank].schedule.slots, scenario.options.ring_slots);
    played.push_back({players[rank].schedule, players[rank].most_open_bytes});
  }
  return played;
}

}  // namespace weightcast::test
