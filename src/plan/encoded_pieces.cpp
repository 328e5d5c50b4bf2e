// Chooses the dtype and quantisation in which each piece is sent. The trainer quantises every
// parameter whose pieces all consist of whole quantisation blocks.
#include <algorithm>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

std::optional<Encoding> encoding_of(const Roster& roster, const Plan& plan, const ShardRef& want) {
  return plan.encoded[want.parameter] ? roster.parameters()[want.parameter].encoding : std::nullopt;
}

std::int64_t end_row_of(const Box& box) { return rows_of(box.offset) + rows_of(box.extent); }

bool ends_inside_block(const Roster& roster, const Plan& plan, const Piece& piece) {
  return std::ranges::any_of(plan.wants(piece), [&](const ShardRef& want) {
    const std::optional<Encoding> encoding = encoding_of(roster, plan, want);
    if (!encoding) {
      return false;
    }
    const Box& outer = roster.box(want.box);
    const std::int64_t rows = end_row_of(plan.boxes[piece.box]) - rows_of(outer.offset);
    return rows % encoding->block().rows != 0 && rows < rows_of(outer.extent);
  });
}

/// The union of two pieces, if `lower` is right below `upper` and both have the same holders and
/// destinations.
std::optional<Box> union_of(const Plan& plan, const Piece& upper, const Piece& lower) {
  const auto place_of = [](const ShardRef& want) { return std::pair(want.group, want.entry); };
  const Box& top = plan.boxes[upper.box];
  const std::size_t dim = top.extent.size() - 2;
  Box both = plan.boxes[lower.box];
  both.offset[dim] -= top.extent[dim];
  const std::int64_t added = std::exchange(both.extent[dim], top.extent[dim]);
  if (both != top || upper.coding != lower.coding ||
      !std::ranges::equal(plan.offers(upper), plan.offers(lower), {}, &ShardRef::group,
                          &ShardRef::group) ||
      !std::ranges::equal(plan.wants(upper), plan.wants(lower), {}, place_of, place_of)) {
    return std::nullopt;
  }
  both.extent[dim] += added;
  return both;
}

/// The plan's pieces, joined wherever a rank holds one block's rows in several shards, as Megatron
/// does the heads of `k_proj`. A joined piece keeps the offers of its first rows.
std::vector<Piece> join_blocks(const Roster& roster, Plan& plan) {
  std::vector<Piece> pieces;
  pieces.reserve(plan.pieces.size());
  std::vector<std::size_t> unfinished;
  for (const Piece& piece : plan.pieces) {
    // A tensor's pieces are ordered by their first row.
    std::erase_if(unfinished, [&](std::size_t index) {
      return pieces[index].tensor != piece.tensor ||
             end_row_of(plan.boxes[pieces[index].box]) < rows_of(plan.boxes[piece.box].offset);
    });
    std::size_t grown = pieces.size();
    for (const std::size_t index : unfinished) {
      if (const std::optional<Box> both = union_of(plan, pieces[index], piece)) {
        pieces[index].box = plan.boxes.intern(*both);
        grown = index;
        break;
      }
    }
    if (std::erase(unfinished, grown) == 0) {
      pieces.push_back(piece);
    }
    if (ends_inside_block(roster, plan, pieces[grown])) {
      unfinished.push_back(grown);
    }
  }
  return pieces;
}

void rule_out_cut_blocks(const Roster& roster, Plan& plan) {
  for (const Piece& piece : join_blocks(roster, plan)) {
    for (const ShardRef& want : plan.wants(piece)) {
      const std::optional<Encoding> encoding = encoding_of(roster, plan, want);
      if (encoding && !encoding->is_whole(plan.boxes[piece.box], roster.box(want.box))) {
        plan.encoded[want.parameter] = false;
      }
    }
  }
}

/// The scales go first, because computing them detects a NaN before its block is sent.
void add_piece(Piece piece, const std::optional<Encoding>& encoding, Plan& plan) {
  if (!encoding) {
    plan.pieces.push_back(piece);
    return;
  }
  for (const Coding::Output output : {Coding::Output::scales, Coding::Output::values}) {
    piece.coding = Coding{*encoding, output};
    plan.pieces.push_back(piece);
  }
}

/// Adds the piece once for each encoding in which it is wanted.
void split_piece(const Roster& roster, Piece piece, Plan& plan) {
  for (;;) {
    const std::optional<Encoding> encoding = encoding_of(roster, plan, plan.wants(piece).front());
    const auto is_alike = [&](const ShardRef& want) {
      return encoding_of(roster, plan, want) == encoding;
    };
    if (std::ranges::all_of(plan.wants(piece), is_alike)) {
      add_piece(piece, encoding, plan);
      return;
    }
    const Piece rest = split_wants(piece, is_alike, plan);
    add_piece(std::exchange(piece, rest), encoding, plan);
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
  for (const Roster::Parameter& parameter : roster.parameters()) {
    plan.encoded.push_back(parameter.encoding.has_value());
  }
  if (std::ranges::count(plan.encoded, true) == 0) {
    return;
  }
  rule_out_cut_blocks(roster, plan);
  const std::vector<Piece> pieces = std::exchange(plan.pieces, {});
  plan.pieces.reserve(2 * pieces.size());
  for (const Piece& piece : pieces) {
    split_piece(roster, piece, plan);
  }
  plan.pieces = join_blocks(roster, plan);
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
      if (const std::optional<Coding>& coding = piece.coding) {
        const std::int64_t size = size_of(dtype_of(roster, piece));
        coded += chunk.count * size;
        band = std::max(band, coding->band_rows() * columns_of(plan.extent(piece)) * size);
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
