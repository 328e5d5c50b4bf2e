#include <sys/stat.h>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "checkpoint/files.hpp"
#include "weightcast/checkpoint.hpp"

namespace weightcast::checkpoint {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

const std::string kIndex = "model.safetensors.index.json";

TensorSpec bytes(const std::string& name, const Shape& shape = {1}) {
  return {name, DType::uint8, shape};
}

class Folders : public InFolder {
 protected:
  /// A file of one-byte tensors, each named by a letter.
  void write_tensors(const std::string& file, const std::string& letters) const {
    std::string members;
    for (std::size_t i = 0; i < letters.size(); ++i) {
      members += (i == 0 ? "" : ",") + entry({letters[i]}, "U8", "1", text(i, ',', i + 1));
    }
    write(file, safetensors('{' + members + '}', letters));
  }

  void write_sharded() const {
    write_tensors("1.safetensors", "ca");
    write_tensors("2.safetensors", "b");
    write(kIndex,
          R"({"weight_map":{"a":"1.safetensors","b":"2.safetensors","c":"1.safetensors"}})");
  }

  auto opening(const std::vector<TensorSpec>& expected = {}) const {
    return [this, expected] { return Checkpoint::open(folder, expected); };
  }
  std::vector<TensorSpec> tensors() const { return opening()().tensors(); }
};

TEST_F(Folders, AnIndexJoinsItsFilesAndIgnoresStrays) {
  write_sharded();
  write("consolidated.safetensors", "junk");
  EXPECT_THAT(tensors(), ElementsAre(bytes("a"), bytes("b"), bytes("c")));
}

TEST_F(Folders, ALoneFileMayHaveAnyNameButTheUsualOneWins) {
  write_tensors("weights.safetensors", "a");
  write("._weights.safetensors", "junk");
  EXPECT_THAT(tensors(), ElementsAre(bytes("a")));
  write_tensors("model.safetensors", "b");
  EXPECT_THAT(tensors(), ElementsAre(bytes("b")));
}

TEST_F(Folders, AnIndexAndItsFilesMustAgree) {
  write_sharded();
  write_tensors("2.safetensors", "bd");
  EXPECT_THAT(opening(), refuses(R"("2.safetensors" holds "d")"));
  write_tensors("2.safetensors", "ab");
  EXPECT_THAT(opening(), refuses(R"("2.safetensors" holds "a")"));
  write_tensors("2.safetensors", "");
  EXPECT_THAT(opening(), refuses(R"(puts "b" in "2.safetensors", which lacks it)"));
}

TEST_F(Folders, AnIndexBesideASingleFileIsAmbiguous) {
  write_sharded();
  write_tensors("model.safetensors", "abc");
  EXPECT_THAT(opening(), refuses("remove whichever is stale"));
}

TEST_F(Folders, WhatStandsInForAFileIsNamed) {
  write_sharded();
  const fs::path file = folder / "2.safetensors";
  write("2.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n");
  EXPECT_THAT(opening(), refuses(file.string() + ": it is a Git LFS pointer"));
  fs::remove(file);
  EXPECT_THAT(opening(), refuses(file.string() + ": it is missing"));
  fs::create_symlink("../blobs/gone", file);
  EXPECT_THAT(opening(), refuses("symbolic link to a file that is missing"));
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_THAT(opening(), refuses("not a regular file"));
}

TEST_F(Folders, AFolderWithoutUsableWeightsSaysWhy) {
  EXPECT_THAT([&] { return Checkpoint::open(folder / "gone"); }, refuses("cannot list"));
  EXPECT_THAT(opening(), refuses("has no safetensors file"));
  write("pytorch_model.bin", "");
  EXPECT_THAT(opening(), refuses("only pickled weights"));
  write_tensors("model-00001-of-00002.safetensors", "a");
  EXPECT_THAT(opening(), refuses(kIndex + " is missing"));
}

TEST_F(Folders, AFileCutAnywhereIsTruncated) {
  write_tensors("model.safetensors", "abc");
  for (auto size = fs::file_size(folder / "model.safetensors"); size-- > 0;) {
    fs::resize_file(folder / "model.safetensors", size);
    EXPECT_THAT(opening(), refuses("truncated")) << size;
  }
}

TEST_F(Folders, AnIndexPastTheLimitIsNotRead) {
  write(kIndex, "");
  fs::resize_file(folder / kIndex, kMaxHeaderBytes + 1);
  EXPECT_THAT(opening(), refuses("limit of 100000000"));
}

TEST_F(Folders, TheFingerprintFollowsContentsNotFiles) {
  write_sharded();
  const std::uint64_t sharded = opening()().fingerprint();
  fs::remove(folder / kIndex);
  write_tensors("model.safetensors", "bac");
  EXPECT_EQ(opening()().fingerprint(), sharded);
  std::fstream(folder / "model.safetensors").seekp(-1, std::ios::end).put('z');
  EXPECT_NE(opening()().fingerprint(), sharded);
}

TEST_F(Folders, FusedExpertsAreSplitOnlyWhereTheyAreExpectedOneByOne) {
  const auto store = [&](const std::string& shape, int size, const std::string& more = "") {
    const std::string fused = entry("0.mlp.experts.gate_up_proj", "U8", shape, text("0,", size));
    write("model.safetensors", safetensors('{' + fused + more + '}', std::string(size, 'x')));
  };
  const std::vector<TensorSpec> expected = {bytes("0.mlp.experts.0.down_proj.weight")};

  store("1,4,3", 12);
  EXPECT_THAT(tensors(), ElementsAre(bytes("0.mlp.experts.gate_up_proj", {1, 4, 3})));
  EXPECT_THAT(opening(expected)().tensors(),
              ElementsAre(bytes("0.mlp.experts.0.gate_proj.weight", {2, 3}),
                          bytes("0.mlp.experts.0.up_proj.weight", {2, 3})));
  const std::string scales = entry("0.mlp.experts.down_proj_scale_inv", "U8", "2,1,1", "0,2");
  write("model.safetensors", safetensors('{' + scales + '}', "xx"));
  EXPECT_THAT(opening(expected)().tensors(),
              testing::Contains(bytes("0.mlp.experts.1.down_proj.weight_scale_inv", {1, 1})));
  store("1,3,4", 12);
  EXPECT_THAT(opening(expected), refuses("have the shape [1, 3, 4]"));
  store("1000000000000,0,3", 0);
  EXPECT_THAT(opening(expected), refuses("limit of 1000000"));
  store("400000,0,3", 0);
  EXPECT_THAT(opening(expected), refuses("are empty"));
  store("1,4,3", 12, ',' + entry("0.mlp.experts.0.up_proj.weight", "U8", "0", "12,12"));
  EXPECT_THAT(opening(expected), refuses("both fused and by itself"));
}

}  // namespace
}  // namespace weightcast::checkpoint
