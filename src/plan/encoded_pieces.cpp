// Chooses the dtype and quantisation in which each piece is sent. The trainer quantises every feed
// whose blocks its shards hold whole.
#include <algorithm>
#include <utility>

#include "plan/boxes.hpp"
#include "plan/quantisable.hpp"
#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

bool takes_codes(const Plan& plan, const ShardRef& want) {
  return plan.quantisers[want.group][want.entry] == Quantiser::trainer;
}

/// Adds a piece for each box of one of the cell's outputs that the same crops want.
void add_output(const Roster& roster, const Cell& cell, Output output, Plan& plan) {
  std::vector<Box> shares;  // relative to what the cell gives
  std::vector<ShardRef> wants;
  for (const Index index : cell.feeds) {
    const Roster::Feed& feed = roster.feeds()[index];
    const Box made =
        feed.recipe.output_of(output, relative_to(roster.box(feed.want.box), cell.box));
    for (Index crop = 0; crop < feed.crops.size(); ++crop) {
      const auto [wanted, box] = feed.crops[crop];
      if (const auto share =
              wanted == output ? intersection(made, roster.box(box)) : std::nullopt) {
        shares.push_back(relative_to(made, *share));
        wants.emplace_back(feed.want).crop = crop;
      }
    }
  }
  overlay(shares, [&](const Box& box, std::span<const Index> inside) {
    const auto first = static_cast<Index>(plan.refs.size());
    plan.refs.insert(plan.refs.end(), cell.offers.begin(), cell.offers.end());
    for (const Index share : inside) {
      plan.refs.push_back(wants[share]);
    }
    plan.pieces.push_back(
        {.tensor = roster.feeds()[cell.feeds.front()].tensor,
         .box = plan.boxes.intern(cell.box),
         .first_offer = first,
         .first_want = first + static_cast<Index>(cell.offers.size()),
         .end = static_cast<Index>(plan.refs.size()),
         .quantised = Piece::Quantised{cell.feeds.front(), output, plan.boxes.intern(box)}});
  });
}

void add_quantised(const Roster& roster, Cell& cell, Plan& plan) {
  std::erase_if(cell.feeds,
                [&](Index feed) { return !takes_codes(plan, roster.feeds()[feed].want); });
  // The scales go first, because a host that computes them finds a NaN before its block is sent.
  for (const Output output : {Output::global_scale, Output::scales, Output::values}) {
    add_output(roster, cell, output, plan);
  }
}

/// Adds the piece for those of its wants that take floats, if any do.
void add_floats(Piece piece, Plan& plan) {
  const auto wants = std::span(plan.refs).subspan(piece.first_want, piece.end - piece.first_want);
  const auto others =
      std::ranges::remove_if(wants, [&](const ShardRef& want) { return takes_codes(plan, want); });
  piece.end -= static_cast<Index>(others.size());
  if (piece.end > piece.first_want) {
    plan.pieces.push_back(piece);
  }
}

void quantise_pieces(const Roster& roster, Plan& plan) {
  const std::vector<Piece> pieces = std::exchange(plan.pieces, {});
  std::vector<bool> is_written(roster.tensors().size());
  for (const Piece& piece : pieces) {
    is_written[piece.tensor] = true;
  }
  std::vector<bool> has_partners(roster.tensors().size());
  for (const Roster::Feed& feed : roster.feeds()) {
    if (is_written[feed.tensor]) {
      plan.quantisers[feed.want.group][feed.want.entry] = Quantiser::trainer;
      has_partners[feed.tensor] = has_partners[feed.tensor] || roster.partners(feed).size() > 1;
    }
  }
  // Whether a tensor can be quantised also depends on its partners' shards, and partners may come
  // in any order.
  for (Index tensor = 0; tensor < has_partners.size(); ++tensor) {
    if (has_partners[tensor]) {
      std::ignore = find_cells(roster, tensor, plan);
    }
  }

  std::optional<Index> tensor;
  for (const Piece& piece : pieces) {
    if (std::exchange(tensor, piece.tensor) != piece.tensor) {
      for (Cell& cell : find_cells(roster, piece.tensor, plan)) {
        add_quantised(roster, cell, plan);
      }
    }
    add_floats(piece, plan);
  }
}

/// A piece that some engines want unrounded, and others not, travels once in each form.
void split_unrounded(const Roster& roster, Plan& plan) {
  const auto is_rounded = [](const Roster::Tensor& it) { return it.unrounded.empty(); };
  if (std::ranges::all_of(roster.tensors(), is_rounded)) {
    return;
  }
  for (Piece piece : std::exchange(plan.pieces, {})) {
    const auto wants_it_so = [&](const ShardRef& want) {
      return std::ranges::any_of(roster.tensors()[piece.tensor].unrounded, [&](const ShardRef& it) {
        return it.group == want.group && it.entry == want.entry;
      });
    };
    const auto count = std::ranges::count_if(plan.wants(piece), wants_it_so);
    if (count > 0 && count < std::ssize(plan.wants(piece))) {
      plan.pieces.push_back(split_wants(piece, wants_it_so, plan));
    }
    piece.unrounded = count > 0;
    plan.pieces.push_back(piece);
  }
}

}  // namespace

void encode_pieces(const Roster& roster, Plan& plan) {
  split_unrounded(roster, plan);
  for (const Roster::Group& group : roster.groups()) {
    plan.quantisers.emplace_back(group.side == Side::rollout ? group.entries : 0);
  }
  if (!roster.feeds().empty()) {
    quantise_pieces(roster, plan);
  }
  for (const Roster::Parameter& parameter : roster.parameters()) {
    plan.parameter_bytes.push_back(parameter.open_bytes);
  }
  for (const Roster::Feed& feed : roster.feeds()) {
    if (plan.quantisers[feed.want.group][feed.want.entry] == Quantiser::engine) {
      plan.parameter_bytes[feed.want.parameter] +=
          roster.box(feed.want.box).extent.elements() * size_of(feed.recipe.encoding.dtype);
    }
  }
}

void count_scratch(const Roster& roster, Plan& plan) {
  for (const BucketContents& contents : plan.contents) {
    // A bucket's first and last chunk may each end inside a row of blocks, all of which is
    // quantised.
    std::int64_t coded = 0;
    std::int64_t band = 0;
    for (Index at = contents.first_chunk; at < contents.end_chunk; ++at) {
      const Chunk& chunk = plan.chunks[at];
      const Piece& piece = plan.pieces[chunk.piece];
      if (piece.quantised) {
        const Coding coding = coding_of(roster, *piece.quantised);
        const std::int64_t size = size_of(coding.dtype());
        coded += chunk.count * size;
        band = std::max(band, coding.band_rows() * columns_of(plan.extent(piece)) * size);
      }
    }
    for (const ShardRef& offer :
         plan.offers(plan.pieces[plan.chunks[contents.first_chunk].piece])) {
      // Twice as much, because the previous bucket's last chunk is still in scratch memory.
      plan.open_bytes[offer.group] = std::max(plan.open_bytes[offer.group], 2 * (coded + 2 * band));
    }
  }
}

}  // namespace weightcast::plan
