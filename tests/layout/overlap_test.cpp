#include "layout/overlap.hpp"

#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace weightcast {
namespace {

/// Visits every element, as an offset in the storage's bytes.
std::set<std::int64_t> bytes_under(const at::Tensor& view) {
  std::set<std::int64_t> bytes;
  for (std::int64_t element = 0; element < view.numel(); ++element) {
    std::int64_t offset = view.storage_offset();
    std::int64_t rest = element;
    for (std::int64_t dim = 0; dim < view.dim(); rest /= view.size(dim++)) {
      offset += rest % view.size(dim) * view.stride(dim);
    }
    for (std::int64_t byte = 0; byte < view.element_size(); ++byte) {
      bytes.insert((offset * view.element_size()) + byte);
    }
  }
  return bytes;
}

TEST(Occupancy, TwoViewsOverlapExactlyIfTheyShareAByte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test is repeatable
  const auto below = [&](int bound) { return static_cast<std::int64_t>(random() % bound); };
  const at::Tensor memory = at::empty({2048}, at::kByte);
  const auto any_view = [&] {
    const std::array dtypes{at::kByte, at::kShort, at::kFloat};
    return memory.view(dtypes.at(below(3)))
        .as_strided({1 + below(3), 1 + below(4), 1 + below(4)}, {below(40), below(12), below(4)},
                    below(30));
  };
  int overlapping = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const at::Tensor one = any_view();
    const at::Tensor other = any_view();
    const std::set<std::int64_t> bytes = bytes_under(one);
    const bool expected = std::ranges::any_of(bytes_under(other),
                                              [&](std::int64_t it) { return bytes.contains(it); });
    ASSERT_EQ(Occupancy(one).overlaps(Occupancy(other)), expected) << "trial " << trial;
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(overlapping, 500);
  EXPECT_LT(overlapping, 2500);
}

TEST(Occupancy, ABoxIsFoundWhereItBegins) {
  const at::Tensor outer = at::empty({6, 5, 4}).permute({2, 0, 1});
  const Occupancy whole(outer);
  EXPECT_EQ(whole.corner_of(whole), (Shape{0, 0, 0}));
  EXPECT_EQ(whole.corner_of(Occupancy(outer.narrow(0, 1, 2).narrow(2, 3, 1))), (Shape{1, 0, 3}));
  EXPECT_EQ(whole.corner_of(Occupancy(outer.slice(1, 0, 6, 2))), std::nullopt);
  EXPECT_EQ(Occupancy(outer.narrow(1, 1, 3)).corner_of(whole), std::nullopt);
}

TEST(Occupancy, StoragesWithoutMemoryOverlapOnlyThemselves) {
  const at::Tensor one = at::empty({4}, at::kMeta);
  EXPECT_TRUE(Occupancy(one).overlaps(Occupancy(one.narrow(0, 1, 1))));
  EXPECT_FALSE(Occupancy(one).overlaps(Occupancy(at::empty({4}, at::kMeta))));
}

}  // namespace
}  // namespace weightcast
