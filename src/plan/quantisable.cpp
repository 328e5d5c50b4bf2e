#include "plan/quantisable.hpp"

#include <algorithm>
#include <utility>

#include "plan/boxes.hpp"

namespace weightcast::plan {
namespace {

std::int64_t end_row_of(const Box& box) { return rows_of(box.offset) + rows_of(box.extent); }

/// Whether two feeds of one tensor get the same bytes from any blocks that both have. One then
/// never cuts the other's blocks, if both start at multiples of the block.
bool quantise_alike(const Roster& roster, const Roster::Feed& one, const Roster::Feed& other) {
  const Box& box = roster.box(one.want.box);
  const Box& other_box = roster.box(other.want.box);
  const auto spans_alike = [&](const auto& side_of, std::int64_t side) {
    return side != Block::kAll || (side_of(box.offset) == side_of(other_box.offset) &&
                                   side_of(box.extent) == side_of(other_box.extent));
  };
  const Block span = one.recipe.span();
  return one.recipe == other.recipe && spans_alike(rows_of, span.rows) &&
         spans_alike(columns_of, span.columns) &&
         std::ranges::equal(roster.partners(one), roster.partners(other), {}, &Roster::Feed::tensor,
                            &Roster::Feed::tensor);
}

bool ends_inside_block(const Roster& roster, const Cell& cell) {
  return std::ranges::any_of(cell.feeds, [&](Index index) {
    const Roster::Feed& feed = roster.feeds()[index];
    const Box& outer = roster.box(feed.want.box);
    const std::int64_t rows = end_row_of(cell.box) - rows_of(outer.offset);
    return rows % feed.recipe.span().rows != 0 && rows < rows_of(outer.extent);
  });
}

/// Whether `lower` is right below `upper`, and both have the same holders and feeds.
bool continues(const Cell& upper, const Cell& lower) {
  const std::size_t dim = upper.box.extent.size() - 2;
  Box lifted = lower.box;
  lifted.offset[dim] -= upper.box.extent[dim];
  lifted.extent[dim] = upper.box.extent[dim];
  return lifted == upper.box && upper.feeds == lower.feeds &&
         std::ranges::equal(upper.offers, lower.offers, {}, &ShardRef::group, &ShardRef::group);
}

/// Adds the cells of feeds that quantise alike. Cells are joined wherever a rank holds one block's
/// rows in several shards, as Megatron does the heads of `k_proj`.
void add_cells(const Roster& roster, const Roster::Tensor& tensor, std::span<const Index> feeds,
               std::vector<Cell>& cells) {
  std::vector<const Box*> boxes;
  boxes.reserve(tensor.offers.size() + feeds.size());
  for (const ShardRef& offer : tensor.offers) {
    boxes.push_back(&roster.box(offer.box));
  }
  for (const Index feed : feeds) {
    boxes.push_back(&roster.box(roster.feeds()[feed].want.box));
  }

  std::vector<std::size_t> unfinished;
  overlay(boxes, [&](const Box& box, std::span<const Index> inside) {
    if (inside.back() < tensor.offers.size()) {
      return;
    }
    Cell cell{box, {}, {}};
    for (const Index index : inside) {
      index < tensor.offers.size() ? cell.offers.push_back(tensor.offers[index])
                                   : cell.feeds.push_back(feeds[index - tensor.offers.size()]);
    }
    // The cells of a matrix come in the order of their first rows.
    std::erase_if(unfinished, [&](std::size_t index) {
      return end_row_of(cells[index].box) < rows_of(box.offset);
    });
    const auto above = std::ranges::find_if(
        unfinished, [&](std::size_t index) { return continues(cells[index], cell); });
    std::size_t grown = cells.size();
    if (above == unfinished.end()) {
      cells.push_back(std::move(cell));
    } else {
      grown = *above;
      cells[grown].box.extent[box.extent.size() - 2] += rows_of(box.extent);
      unfinished.erase(above);
    }
    if (ends_inside_block(roster, cells[grown])) {
      unfinished.push_back(grown);
    }
  });
}

/// Whether a group holds all of a box throughout the update. A group that streams does not.
bool keeps(const Roster& roster, Index group, const Roster::Tensor& tensor, const Box& box) {
  std::vector<const Box*> boxes{&box};
  for (const ShardRef& offer : tensor.offers) {
    if (offer.group == group) {
      boxes.push_back(&roster.box(offer.box));
    }
  }
  bool is_covered = roster.groups()[group].stream.empty();
  overlay(boxes, [&](const Box& /*cell*/, std::span<const Index> inside) {
    is_covered &= inside.back() != 0;
  });
  return is_covered;
}

bool holders_keep_partners(const Roster& roster, const Cell& cell) {
  const Roster::Feed& feed = roster.feeds()[cell.feeds.front()];
  return std::ranges::all_of(roster.partners(feed), [&](const Roster::Feed& partner) {
    const Roster::Tensor& tensor = roster.tensors()[partner.tensor];
    return &partner == &feed || std::ranges::all_of(cell.offers, [&](const ShardRef& offer) {
      return keeps(roster, offer.group, tensor, matrices_at(cell.box, tensor.spec.shape));
    });
  });
}

}  // namespace

std::vector<Cell> find_cells(const Roster& roster, Index tensor, Plan& plan) {
  std::vector<Cell> cells;
  std::vector<Index> feeds = roster.tensors()[tensor].feeds;
  for (auto first = feeds.begin(); first != feeds.end();) {
    const Roster::Feed& model = roster.feeds()[*first];
    const auto end = std::stable_partition(first, feeds.end(), [&](Index feed) {
      return quantise_alike(roster, model, roster.feeds()[feed]);
    });
    add_cells(roster, roster.tensors()[tensor], {first, end}, cells);
    first = end;
  }

  for (const Cell& cell : cells) {
    const bool has_partners_at_hand = holders_keep_partners(roster, cell);
    for (const Index index : cell.feeds) {
      const Roster::Feed& feed = roster.feeds()[index];
      if (!has_partners_at_hand || !feed.recipe.is_whole(cell.box, roster.box(feed.want.box))) {
        for (const Roster::Feed& partner : roster.partners(feed)) {
          plan.quantisers[partner.want.group][partner.want.entry] = Quantiser::engine;
        }
      }
    }
  }
  return cells;
}

}  // namespace weightcast::plan
