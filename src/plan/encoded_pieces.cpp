// Leaves quantising to the trainer, for each parameter whose pieces are all whole blocks.
#include <algorithm>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

std::vector<bool> choose_parameters(const Roster& roster, const Plan& plan) {
  std::vector<bool> encoded;
  encoded.reserve(roster.parameters().size());
  for (const Roster::Parameter& parameter : roster.parameters()) {
    encoded.push_back(parameter.encoding.has_value());
  }
  for (const Piece& piece : plan.pieces) {
    for (const Claim& want : plan.wants(piece)) {
      const std::optional<Encoding>& encoding = roster.parameters()[want.parameter].encoding;
      if (encoding && !encoding->is_whole(plan.boxes[piece.box], roster.box(want.box))) {
        encoded[want.parameter] = false;
      }
    }
  }
  return encoded;
}

/// The scales go first: making them finds a NaN before its block is sent.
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
  const auto encoding_of = [&](const Claim& want) {
    return plan.encoded[want.parameter] ? roster.parameters()[want.parameter].encoding
                                        : std::nullopt;
  };
  for (;;) {
    const std::optional<Encoding> encoding = encoding_of(plan.wants(piece).front());
    const auto is_alike = [&](const Claim& want) { return encoding_of(want) == encoding; };
    if (std::ranges::all_of(plan.wants(piece), is_alike)) {
      add_piece(piece, encoding, plan);
      return;
    }
    const Piece rest = split_wants(piece, is_alike, plan);
    add_piece(std::exchange(piece, rest), encoding, plan);
  }
}

}  // namespace

void encode_pieces(const Roster& roster, Plan& plan) {
  plan.encoded = choose_parameters(roster, plan);
  if (std::ranges::count(plan.encoded, true) == 0) {
    return;
  }
  const std::vector<Piece> pieces = std::exchange(plan.pieces, {});
  plan.pieces.reserve(2 * pieces.size());
  for (const Piece& piece : pieces) {
    split_piece(roster, piece, plan);
  }
}

void count_scratch(const Roster& roster, Plan& plan) {
  for (const Load& load : plan.loads) {
    // A load's first and last chunk may each end inside a row of blocks, which is made whole.
    std::int64_t coded = 0;
    std::int64_t band = 0;
    for (Index at = load.first_chunk; at < load.end_chunk; ++at) {
      const Chunk& chunk = plan.chunks[at];
      const Piece& piece = plan.pieces[chunk.piece];
      if (const std::optional<Coding>& coding = piece.coding) {
        const std::int64_t size = size_of(dtype_of(roster, piece));
        coded += chunk.count * size;
        band = std::max(band, coding->band_rows() * columns_of(plan.extent(piece)) * size);
      }
    }
    for (const Claim& offer : plan.offers(plan.pieces[plan.chunks[load.first_chunk].piece])) {
      // The last chunk of the load before is still there.
      plan.open_bytes[offer.group] = std::max(plan.open_bytes[offer.group], 2 * (coded + 2 * band));
    }
  }
}

}  // namespace weightcast::plan
