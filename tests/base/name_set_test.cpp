#include "base/name_set.hpp"

#include <gtest/gtest.h>

namespace weightcast {
namespace {

TEST(NameSet, MatchesWholeNamesOnly) {
  const NameSet set({"mlp.gate", "*.bias", "layers.*.experts.*.w1"});
  EXPECT_TRUE(set.contains("mlp.gate"));
  EXPECT_FALSE(set.contains("mlp.gate_up_proj"));
  EXPECT_FALSE(set.contains("x.mlp.gate"));
  EXPECT_TRUE(set.contains("q_proj.bias"));
  EXPECT_FALSE(set.contains("q_proj.bias_scale"));
  EXPECT_TRUE(set.contains("layers.10.experts.3.w1"));
  EXPECT_FALSE(set.contains("layers.10.shared.w1"));
}

TEST(NameSet, OnlyTheStarIsSpecial) {
  EXPECT_TRUE(matches("*", ""));
  EXPECT_TRUE(matches("a[0]?*", "a[0]?b"));
  EXPECT_FALSE(matches("a.b*", "axb"));
  EXPECT_FALSE(matches("ab*ba", "aba"));
}

}  // namespace
}  // namespace weightcast
