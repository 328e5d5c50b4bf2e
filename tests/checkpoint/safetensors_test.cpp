#include "checkpoint/safetensors.hpp"

#include <random>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "checkpoint/files.hpp"
#include "weightcast/checkpoint.hpp"

namespace weightcast::checkpoint {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::Pair;

auto parsing(const std::string& members, std::int64_t data_bytes) {
  return [=] { return parse_header('{' + members + '}', data_bytes); };
}

auto indexing(const std::string& members) {
  return [=] { return parse_index(R"({"weight_map":{)" + members + "}}"); };
}

TEST(Header, GivesScalarsEmptyTensorsAndUnalignedOffsetsByName) {
  const std::string members = R"("__metadata__":{"shape":"pt"},)" + entry("c", "U8", "3", "0,3") +
                              ',' + entry("a", "F32", "", "3,7") + ',' +
                              entry("b", "BF16", "0,8", "3,3");
  EXPECT_THAT(parsing(members, 7)(),
              ElementsAre(FieldsAre(TensorSpec{"a", DType::float32, {}}, 3),
                          FieldsAre(TensorSpec{"b", DType::bfloat16, {0, 8}}, 3),
                          FieldsAre(TensorSpec{"c", DType::uint8, {3}}, 0)));
}

TEST(Header, MustCoverTheDataExactlyOnce) {
  const std::string a = entry("a", "U8", "4", "0,4");
  EXPECT_THAT(parsing(a, 3), refuses(R"(truncated: its tensor "a" ends at byte 4)"));
  EXPECT_THAT(parsing(a, 6), refuses("2 bytes after its last tensor"));
  EXPECT_THAT(parsing(a + ',' + entry("b", "U8", "4", "2,6"), 6), refuses("overlap"));
  EXPECT_THAT(parsing(a + ',' + entry("b", "U8", "4", "5,9"), 9), refuses("gap of 1 bytes"));
  EXPECT_THAT(parsing(a + ',' + entry("a", "U8", "4", "4,8"), 8), refuses(R"("a" twice)"));
}

TEST(Header, RefusesAMalformedTensor) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {entry("a", "F32", "2", "0,4"), "takes 8 bytes"},
      {entry("a", "U8", "4", "4,0"), "takes 4 bytes"},
      {entry("a", "F4", "8", "0,4"), R"(dtype "F4")"},
      {entry("a", "U8", "-4", "0,4"), "not a whole number"},
      {entry("a", "U8", "4.0", "0,4"), "not a whole number"},
      {entry("a", "U8", "[4]", "0,4"), "not a whole number"},
      {entry("a", "U8", "4", "9223372036854775808,9223372036854775812"), "not a whole number"},
      {entry("a", "F32", "4611686018427387905", "0,4"), "impossibly large"},
      {entry("a", "U8", "4294967296,4294967296,0", "0,0"), "impossibly large"},
      {entry("a", "U8", "1,1,1,1,1,1,4", "0,4"), "more than 6 values"},
      {entry("a", "U8", "4", "0,4,4"), "two data_offsets"},
      {R"("a":{"dtype":"U8","shape":4,"data_offsets":[0,4]})", "no list for its shape"},
      {R"("a":{"dtype":"U8","dtype":"I8"})", "dtype twice"},
      {R"("a":{"dtype":1})", R"(dtype "1")"},
      {R"("a":[[1]])", "needs a dtype"},
      {R"("a":4)", "needs a dtype"},
      {R"("a":)", "not valid JSON"},
  };
  for (const auto& [members, cause] : cases) {
    EXPECT_THAT(parsing(members, 4), refuses(cause)) << members;
  }
  EXPECT_THAT([] { return parse_header("[]", 0); }, refuses("not a JSON object"));
}

TEST(Header, KeepsANameFromBreakingItsMessage) {
  EXPECT_THAT(parsing(R"("a\n\u001b":4)", 0), refuses(R"("a\n\u001b")"));
  EXPECT_THAT(parsing('"' + std::string(100'000, 'a') + "\":4", 0),
              ::testing::ThrowsMessage<CheckpointError>(::testing::ResultOf(
                  [](const std::string& what) { return what.size(); }, ::testing::Lt(400))));
}

TEST(Header, RefusesDeepNesting) {
  EXPECT_THAT(parsing(R"("__metadata__":)" + std::string(1'000'000, '['), 0), refuses("nested"));
}

TEST(Header, RefusesOneTensorPastTheLimit) {
  std::string members = entry("last", "U8", "0", "0,0");
  for (std::int64_t i = 0; i < kMaxCheckpointTensors; ++i) {
    members += ',' + entry(std::to_string(i), "U8", "0", "0,0");
  }
  EXPECT_THAT(parsing(members, 0), refuses("limit of 1000000"));
}

TEST(Header, IsValidOrRefusedWhateverByteChanges) {
  const std::string good =
      '{' + entry("a", "F32", "2,3", "0,24") + ',' + entry("b", "I16", "4", "24,32") + '}';
  const std::string_view likely = R"(0123456789[]{},:"-e)";
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    std::string json = good;
    json[random() % json.size()] = likely[random() % likely.size()];
    try {
      for (const auto& [spec, offset] : parse_header(json, 32)) {
        ASSERT_TRUE(offset >= 0 && offset + spec.bytes() <= 32) << json;
      }
    } catch (const CheckpointError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

TEST(Length, IsCheckedBeforeAnythingIsAllocated) {
  const auto length = [](const std::string& start, std::int64_t file_bytes) {
    return [=] { return parse_length(start, file_bytes); };
  };
  EXPECT_EQ(length(length_bytes(kMaxHeaderBytes), kMaxHeaderBytes + 8)(), kMaxHeaderBytes);
  EXPECT_THAT(length(length_bytes(kMaxHeaderBytes + 1), 1 << 30), refuses("limit of 100000000"));
  EXPECT_THAT(length(length_bytes(UINT64_MAX), 100), refuses("limit"));
  EXPECT_THAT(length(length_bytes(93), 100), refuses("truncated"));
  EXPECT_THAT(length("", 0), refuses("only 0 bytes"));
  EXPECT_THAT(length("version ", 134), refuses("Git LFS pointer"));
}

TEST(Index, ToleratesAByteOrderMarkAndOtherKeys) {
  const std::string json = R"({"metadata":{"weight_map":1},"weight_map":{"a":"./x","b":"d/y"}})";
  EXPECT_THAT(parse_index("\xEF\xBB\xBF" + json + "\r\n"),
              ElementsAre(Pair("a", "x"), Pair("b", "d/y")));
}

TEST(Index, CannotNameAFileOutsideItsFolder) {
  for (const char* file : {"../x", "d/../../x", "/x", "..", "", "d/", R"(x\u0000y)"}) {
    EXPECT_THAT(indexing(text(R"("a":")", file, '"')), refuses("no file inside")) << file;
  }
}

TEST(Index, RefusesAMalformedMap) {
  EXPECT_THAT(indexing(R"("a":"x","a":"y")"), refuses(R"("a" twice)"));
  EXPECT_THAT(indexing(R"("a":["x"])"), refuses("no file name"));
  EXPECT_THAT(indexing(""), refuses("no weight_map"));
  EXPECT_THAT([] { return parse_index(R"({"weight_map":["x"]})"); }, refuses("not an object"));
}

}  // namespace
}  // namespace weightcast::checkpoint
