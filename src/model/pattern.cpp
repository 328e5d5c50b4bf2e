#include "model/pattern.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model {
namespace {

void expect(bool holds, const Row& row, const auto&... reason) {
  if (!holds) {
    throw UsageError(text("the family's row ", row.name, " ", row.shape, " ", reason...));
  }
}

void check_row(const Row& row) {
  expect(!row.name.empty() && !row.megatron.empty(), row,
         "needs a name in the checkpoint and one in Megatron");
  expect(split_dim(row) < row.shape.size(), row, "needs a dimension ", split_dim(row));
  expect(row.split == Split::none || (row.units.value > 0 && length(row) % row.units.value == 0),
         row, "needs `units` that divide its split dimension, not ", row.units.value);
  expect(!row.gated || (row.split == Split::rows && length(row) % (2 * row.units.value) == 0), row,
         "is gated, so it must be split by rows, into `units` of two equal halves");
  expect(per_expert(row.name) == per_expert(row.megatron), row,
         "needs {} in both its name and Megatron's, or in neither");
  if (per_expert(row.name)) {
    expect(!row.vllm.empty() && !per_expert(row.vllm), row,
           "needs a name without {} for vLLM's stack of experts");
    expect(row.split != Split::vocabulary && row.split != Split::kv_heads, row,
           "is an expert's, so it can be split only by rows or columns");
  }
}

/// One member for each of the row's segments, or else the member as it is.
std::vector<FusedRow> segments_of(const FusedRow& member) {
  const Row& row = member.row;
  if (row.segments.empty()) {
    return {member};
  }
  std::vector<FusedRow> segments;
  std::int64_t start = 0;
  for (const std::int64_t size : row.segments) {
    expect(size > 0 && size <= length(row) - start, row, "has a segment of ", size,
           " that does not fit; its `segments` must add up to its split dimension");
    FusedRow& segment = segments.emplace_back(FusedRow{row, member.offset, start});
    segment.row.shape[split_dim(row)] = size;
    check_row(segment.row);
    start += size;
  }
  expect(start == length(row), row, "needs `segments` that add up to its split dimension");
  return segments;
}

bool can_fuse(const Row& one, const Row& other) {
  const auto across = [](const Row& row) {
    Shape shape = row.shape;
    shape[split_dim(row)] = 0;
    return shape;
  };
  return across(one) == across(other) && one.float32 == other.float32 &&
         one.shared_expert == other.shared_expert && one.tied_to == other.tied_to &&
         per_expert(one.name) == per_expert(other.name) &&
         (one.split == Split::none) == (other.split == Split::none) &&
         one.split != Split::vocabulary && other.split != Split::vocabulary;
}

void fuse(std::vector<Fusion>& fusions, const std::string& name, const FusedRow& member) {
  const auto fusion = std::ranges::find(fusions, name, &Fusion::name);
  if (fusion == fusions.end()) {
    fusions.push_back({name, {member}});
    return;
  }
  expect(can_fuse(fusion->front(), member.row), member.row, "cannot be fused with ",
         fusion->front().name, " ", fusion->front().shape, " as ", name,
         "; they must be split alike and differ only in that dimension");
  fusion->members.push_back(member);
  const std::int64_t groups = fusion->kv_heads();
  for (const FusedRow& each : fusion->members) {
    expect(groups == 0 || each.row.units.value % groups == 0, each.row,
           "needs `units` that are a multiple of the ", groups, " key and value heads in ", name);
  }
}

}  // namespace

void Pattern::add(const FusedRow& member) {
  const Row& row = member.row;
  check_row(row);
  for (const FusedRow& segment : segments_of(member)) {
    fuse(megatron, row.megatron, segment);
    fuse(vllm, row.vllm.empty() ? row.name : row.vllm, segment);
  }
}

}  // namespace weightcast::model
