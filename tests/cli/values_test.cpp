#include "cli/values.hpp"

#include <gtest/gtest.h>

#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

TEST(Bytes, AreReadAsPeopleTypeThem) {
  for (const char* typed :
       {"67108864", "64m", "64M", "64Mi", "64MiB", " 64 mib ", "65536k", "0.0625GiB"}) {
    EXPECT_EQ(parse_bytes(typed), 64 << 20) << typed;
  }
  EXPECT_EQ(parse_bytes("64MB"), 64'000'000);
  EXPECT_EQ(parse_bytes("37 B"), 37);
  EXPECT_EQ(parse_bytes("010"), 10);
  EXPECT_EQ(parse_bytes("123456789 B"), 123'456'789);
  EXPECT_EQ(parse_bytes("1234567k"), 1'234'567 << 10);
  EXPECT_EQ(parse_bytes("1.5GiB"), std::int64_t{3} << 29);
}

TEST(Bytes, RefuseWhatIsNotASize) {
  for (const char* typed :
       {"", "MiB", "0", "-4", "1.5", "1,5m", "4Mbit", "4iB", "0x10", "nan", "inf", "1e30", "4 4",
        "-4k", "nan k", "1e999", "99999999TiB", "4 apples", "1e"}) {
    EXPECT_THROW(std::ignore = parse_bytes(typed), UsageError) << typed;
  }
}

TEST(Rates, TellBitsFromBytes) {
  for (const char* typed : {"400gbit", "400 Gbit/s", "400GBIT", "400Gb/s", "400Gbps", "400G",
                            "0.4tbit", "50GB/s", "50 GBps", "50gbyte/s"}) {
    EXPECT_DOUBLE_EQ(parse_rate(typed), 50e9) << typed;
  }
  EXPECT_DOUBLE_EQ(parse_rate("400mbit"), 50e6);
  EXPECT_DOUBLE_EQ(parse_rate("1GiB/s"), 1 << 30);
  for (const char* typed : {"400", "0gbit", "fast", "gbit", "-1gbit", "nan gbit", "400/s",
                            "400gbbit", "400gbit/h", "1e308tbit", "4e"}) {
    EXPECT_THROW(std::ignore = parse_rate(typed), UsageError) << typed;
  }
}

TEST(Times, AreSecondsUnlessTheyHaveAUnit) {
  for (const char* typed : {"90", "90 s", "1.5min", "90000ms"}) {
    EXPECT_DOUBLE_EQ(parse_seconds(typed).count(), 90) << typed;
  }
  EXPECT_DOUBLE_EQ(parse_seconds("1234567us").count(), 1.234567);
  EXPECT_DOUBLE_EQ(parse_seconds("1h").count(), 3600);
  for (const char* typed : {"0", "-1", "nan", "inf", "1e9", "1e308h", "min", "3 4", "3 days"}) {
    EXPECT_THROW(std::ignore = parse_seconds(typed), UsageError) << typed;
  }
}

TEST(Sizes, IgnoreCaseSpaceAndOrder) {
  EXPECT_EQ(format_sizes(parse_trainer("ETP=7, ep = 6,dp=5,vpp=4,pp=3, TP=2,")),
            "tp=2,pp=3,vpp=4,dp=5,ep=6,etp=7");
  EXPECT_EQ(parse_trainer("tp=4").etp, 1);
  EXPECT_EQ(parse_rollout("Replicas=3").replicas, 3);
}

TEST(Sizes, RefuseUnknownRepeatedAndMalformedKeys) {
  for (const char* typed : {"", ",", "2", "tp", "tp=", "tp=0", "tp=-1", "tp=2.0", "tp=2x", "cp=2",
                            "replicas=2", "tp=2,TP=2", "tp=2 pp=2", "tp=4294967298"}) {
    EXPECT_THROW(std::ignore = parse_trainer(typed), UsageError) << typed;
  }
}

TEST(Formatting, PicksAUnit) {
  EXPECT_EQ(format_bytes(0), "0 B");
  EXPECT_EQ(format_bytes(1536), "1.50 KiB");
  EXPECT_EQ(format_bytes(std::int64_t{4} << 30), "4 GiB");
  EXPECT_EQ(format_rate(50e9), "400 Gbit/s");
  EXPECT_EQ(format_seconds(0.01234), "12.3 ms");
}

TEST(Formatting, CondensesRanks) {
  EXPECT_EQ(format_numbers("rank", {3}), "rank 3");
  EXPECT_EQ(format_numbers("rank", {0, 1, 2, 5}), "ranks 0-2, 5");
  EXPECT_EQ(format_numbers("node", {0, 2, 4, 6, 7}), "nodes 0, 2, 4 and 2 more");
}

}  // namespace
}  // namespace weightcast::cli
