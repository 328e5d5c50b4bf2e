#include "layout/checks.hpp"

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "plan/boxes.hpp"
#include "weightcast/error.hpp"

namespace weightcast::layouts {
namespace {

/// One dimension of a part, counted from the last. A dimension that the part lacks has length 1.
struct Span {
  Span(const Part& part, std::size_t from_end)
      : at(pick(part.at, from_end, 0)),
        offset(pick(part.box.offset, from_end, 0)),
        extent(pick(part.box.extent, from_end, 1)),
        whole(pick(part.tensor.shape, from_end, 1)) {}

  static std::int64_t pick(const Shape& shape, std::size_t from_end, std::int64_t otherwise) {
    return from_end < shape.size() ? shape[shape.size() - 1 - from_end] : otherwise;
  }

  std::int64_t at;
  std::int64_t offset;
  std::int64_t extent;
  std::int64_t whole;
};

void check_span(const LocalTensor& local, const Part& part, std::size_t from_end, std::int64_t step,
                std::string_view blocks) {
  const Span span(part, from_end);
  const std::string_view unit = from_end == 0 ? "column" : "row";
  const std::int64_t end = span.offset + span.extent;
  const auto held = [&] {
    return text(local.spec.name, local.spec.shape, " holds ", unit, "s ", span.offset, " to ", end,
                " of ", part.tensor.name, part.tensor.shape);
  };
  if (span.offset % step != 0 || (end % step != 0 && end != span.whole)) {
    throw UsageError(text(held(), ", which cuts ", blocks, " of ", step, " ", unit,
                          "s; shard it at multiples of ", step, ", or use another layout"));
  }
  const bool last = span.at + span.extent == Span::pick(local.spec.shape, from_end, 1);
  if (span.at % step != 0 || (end % step != 0 && !last)) {
    throw UsageError(text(held(), " from its ", unit, " ", span.at, ", so one of ", blocks, " of ",
                          step, " ", unit,
                          "s would be shared with the adjacent part; each fused part ",
                          "but the last needs a multiple of ", step, ", so use another layout"));
  }
}

}  // namespace

void check_matrices(const TensorSpec& spec, std::string_view layout) {
  if (spec.shape.size() < 2 || spec.shape.size() > 3 || spec.shape.elements() <= 0) {
    throw UsageError(text(spec.name, " has the shape ", spec.shape, ", but ", layout,
                          " takes a matrix or a stack of them, with at least one element"));
  }
}

const LocalTensor& unquantised_weight(const std::vector<LocalTensor>& canonical,
                                      std::string_view layout) {
  if (canonical.empty()) {
    throw UsageError(text(layout, " needs a canonical tensor"));
  }
  const TensorSpec& spec = canonical.front().spec;
  if (canonical.size() > 1 && canonical[1].role == Role::scale) {
    throw UsageError(text(spec.name, " is already ", spec.dtype, ", scaled by ",
                          canonical[1].spec.name, canonical[1].spec.shape, ", and ", layout,
                          " takes only unquantised weights; leave ", layout, " out"));
  }
  if (canonical.size() > 1) {
    throw UsageError(text(spec.name, " is one of ", canonical.size(), " canonical tensors, but ",
                          layout, " takes one; make a parameter of each"));
  }
  if (!is_wide_float(spec.dtype)) {
    throw UsageError(text(spec.name, " is ", spec.dtype, ", which ", layout,
                          " cannot take; load it as bfloat16"));
  }
  check_matrices(spec, layout);
  return canonical.front();
}

void check_uncut(const LocalTensor& local, Block block, std::string_view blocks) {
  for (const Part& part : local.parts) {
    check_span(local, part, 1, block.rows, blocks);
    check_span(local, part, 0, block.columns, blocks);
  }
}

std::string name_element(const LocalTensor& local, const Shape& index) {
  for (const Part& part : local.parts) {
    const Box box = plan::local_box(part);
    Box element = box;
    for (std::size_t dim = 0; dim < index.size(); ++dim) {
      element.offset[dim] = index[dim] - box.offset[dim];
      element.extent[dim] = 1;
    }
    if (fits(element, box.extent)) {
      Shape global = part.box.offset;
      for (std::size_t dim = 0; dim < global.size(); ++dim) {
        global[dim] += element.offset[index.size() - global.size() + dim];
      }
      return text(part.tensor.name, global);
    }
  }
  return text(local.spec.name, index);
}

}  // namespace weightcast::layouts
