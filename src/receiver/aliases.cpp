#include "receiver/aliases.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <tuple>
#include <typeinfo>
#include <utility>

#include "base/text.hpp"
#include "layout/overlap.hpp"
#include "plan/boxes.hpp"
#include "receiver/feeds.hpp"
#include "weightcast/derived.hpp"
#include "weightcast/error.hpp"

namespace weightcast::receiver {
namespace {

using Ties = std::vector<plan::Manifest::Tie>;

/// One runtime tensor.
struct Occupant {
  Resident resident;
  std::size_t index;
  Occupancy occupancy;

  [[nodiscard]] const Parameter& parameter() const { return *resident.parameter; }
  [[nodiscard]] bool is_plain() const { return parameter().layout == plain_layout(); }
  [[nodiscard]] const std::string& name() const {
    return is_plain() ? parameter().canonical[index].spec.name : parameter().name;
  }
};

/// The part's share of a box of its local tensor.
Part share_of(Part part, const Box& local) {
  const Box inside = plan::relative_to(plan::local_box(part), local);
  const std::size_t stacked = part.at.size() - part.box.extent.size();
  const auto unstacked = [&](const Shape& shape) {
    return Shape(std::span(shape).subspan(stacked));
  };
  part.box = plan::placed_in(part.box, {unstacked(inside.offset), unstacked(inside.extent)});
  part.at = local.offset;
  return part;
}

/// What the trainer holds of a part.
plan::Manifest::Tie::End tie_end(const Part& part) {
  if (part.derived) {
    return {part.derived->source.name, part.derived->source.shape, floats_of(part)};
  }
  return {part.tensor.name, part.tensor.shape, part.box};
}

/// Whether two parts hold equal bytes whenever the ends of their tie are equal.
bool can_be_tied(const Part& one, const Part& other) {
  if (!one.derived || !other.derived) {
    return !one.derived && !other.derived && one.box.extent.size() == other.box.extent.size();
  }
  const auto form_of = [](const Derived& it) {
    return std::tie(it.source.shape, it.quantisation, it.output, it.partners, it.transposed);
  };
  return form_of(*one.derived) == form_of(*other.derived) && one.box == other.box;
}

/// The pairs of a box before `split` and one from there on that overlap.
std::set<std::pair<plan::Index, plan::Index>> find_overlaps(const std::vector<Box>& boxes,
                                                            std::size_t split) {
  std::set<std::pair<plan::Index, plan::Index>> pairs;
  plan::overlay(boxes, [&](const Box& /*cell*/, std::span<const plan::Index> inside) {
    // The boxes on each side tile a tensor, so a cell lies in at most one of each.
    if (inside.front() < split && inside.back() >= split) {
      pairs.emplace(inside.front(), inside.back());
    }
  });
  return pairs;
}

/// Adds the ties of an `inner` tensor that lies in `outer` from `corner` on. Returns false if
/// padding overlaps a part, since zeroing the padding would clear a weight.
bool tie_parts(const LocalTensor& outer, const LocalTensor& inner, const Shape& corner,
               Ties& ties) {
  const Box window{corner, inner.spec.shape};
  std::int64_t unmatched = 0;  // elements that are a part on one side alone
  std::vector<Box> boxes;
  for (const Part& part : outer.parts) {
    const std::optional<Box> covered =
        plan::intersection(boxes.emplace_back(plan::local_box(part)), window);
    unmatched += covered ? covered->extent.elements() : 0;
  }
  for (const Part& own : inner.parts) {
    unmatched +=
        boxes.emplace_back(plan::placed_in(window, plan::local_box(own))).extent.elements();
  }
  for (const auto& [one, other] : find_overlaps(boxes, outer.parts.size())) {
    const Box shared = plan::intersection(boxes[one], boxes[other]).value();
    const Part part = share_of(outer.parts[one], shared);
    const Part own =
        share_of(inner.parts[other - outer.parts.size()], plan::relative_to(window, shared));
    if (!can_be_tied(part, own)) {
      continue;
    }
    unmatched -= 2 * shared.extent.elements();
    const plan::Manifest::Tie tie{{tie_end(part), tie_end(own)}};
    if (tie.ends[0] != tie.ends[1]) {
      ties.push_back(tie);
    }
  }
  return unmatched == 0;
}

/// Whether both parameters have the same kind of layout and the very same runtime tensors.
bool are_alike(const Parameter& one, const Parameter& other) {
  const auto is_same_view = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && Occupancy(a).corner_of(Occupancy(b));
  };
  const auto form_of = [](const LocalTensor& it) {
    return std::pair(it.spec.dtype, it.spec.shape);
  };
  const Layout& layout = *one.layout;
  const Layout& other_layout = *other.layout;
  // A layout that works in place and cannot invert would post-process its own result again.
  const bool cannot_repeat = layout.in_place() && !layout.invertible();
  return !cannot_repeat && typeid(layout) == typeid(other_layout) &&
         std::ranges::equal(one.runtime, other.runtime, is_same_view) &&
         std::ranges::equal(one.canonical, other.canonical, {}, form_of, form_of);
}

/// Adds the ties between two tensors that overlap, and says whether they explain the overlap.
bool tie_together(const Occupant& outer, const Occupant& inner, Ties& ties) {
  const std::vector<LocalTensor>& outside = outer.parameter().canonical;
  const std::vector<LocalTensor>& inside = inner.parameter().canonical;
  if (outer.is_plain() && inner.is_plain()) {
    const std::optional<Shape> corner = outer.occupancy.corner_of(inner.occupancy);
    return corner && tie_parts(outside[outer.index], inside[inner.index], *corner, ties);
  }
  bool is_tied = are_alike(outer.parameter(), inner.parameter());
  for (std::size_t i = 0; is_tied && i < outside.size(); ++i) {
    is_tied = tie_parts(outside[i], inside[i], Shape::zeros(inside[i].spec.shape.size()), ties);
  }
  return is_tied;
}

/// Whether the overlap is harmless: one tensor is a frozen view of the other, as a transposed head
/// is, or both are frozen.
bool is_frozen_alias(const Occupant& earlier, const Occupant& later) {
  const int frozen = int{earlier.resident.is_frozen} + int{later.resident.is_frozen};
  return frozen == 2 || (frozen == 1 && !earlier.occupancy.comes_before(later.occupancy));
}

std::vector<Occupant> list_occupants(std::span<const Resident> residents) {
  std::vector<Occupant> occupants;
  for (const Resident& resident : residents) {
    for (std::size_t index = 0; const at::Tensor& tensor : resident.parameter->runtime) {
      if (tensor.has_storage() && tensor.numel() > 0) {
        occupants.push_back({resident, index, Occupancy(tensor)});
      }
      ++index;
    }
  }
  std::ranges::stable_sort(occupants, [](const Occupant& one, const Occupant& other) {
    return one.occupancy.comes_before(other.occupancy);
  });
  return occupants;
}

}  // namespace

Ties find_ties(std::span<const Resident> residents) {
  Ties ties;
  const std::vector<Occupant> occupants = list_occupants(residents);
  std::vector<const Occupant*> open;  // the earlier tensors that may overlap the next one
  for (const Occupant& next : occupants) {
    std::erase_if(open, [&](const Occupant* it) { return !it->occupancy.reaches(next.occupancy); });
    bool is_covered = false;
    for (const Occupant* earlier : open) {
      // A layout may derive one of its runtime tensors as a view of another.
      const bool is_within_layout = &earlier->parameter() == &next.parameter() && !next.is_plain();
      if (is_within_layout || !earlier->occupancy.overlaps(next.occupancy)) {
        continue;
      }
      if (tie_together(*earlier, next, ties)) {
        is_covered |= !earlier->resident.is_frozen;
      } else if (!is_frozen_alias(*earlier, next)) {
        throw UsageError(
            text(earlier->name(), " and ", next.name(),
                 " overlap in memory, so writing one would damage the other; give "
                 "each its own memory, and turn off any weight offloading in the engine"));
      }
    }
    if (!is_covered) {
      open.push_back(&next);
    }
  }
  return ties;
}

}  // namespace weightcast::receiver
