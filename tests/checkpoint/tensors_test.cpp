#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <sys/resource.h>

#include <csignal>
#include <random>

#include "checkpoint/files.hpp"
#include "weightcast/checkpoint.hpp"
#include "weightcast/shard.hpp"

namespace weightcast::checkpoint {
namespace {

namespace fs = std::filesystem;

at::Tensor counting(const Shape& shape) {
  return at::arange(shape.elements(), at::kInt).view(shape);
}

/// What the kernel says that this process has read so far.
std::int64_t bytes_read() {
  std::string label;
  std::int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> label >> bytes;
  return bytes;
}

class Weights : public InFolder {
 protected:
  Checkpoint save(const NamedTensors& tensors) const {
    write_safetensors(file, tensors);
    return Checkpoint::open(folder);
  }

  const fs::path file = folder / "model.safetensors";
};

TEST_F(Weights, AnyBoxArrivesInAnyView) {
  std::mt19937 random(1);
  const auto below = [&](std::int64_t bound) {
    return static_cast<std::int64_t>(random() % bound);
  };
  for (int trial = 0; trial < 200; ++trial) {
    Shape shape;
    for (std::int64_t dims = below(5); dims > 0; --dims) {
      shape.push_back(1 + below(5));
    }
    at::Tensor want = counting(shape);
    const Checkpoint checkpoint = save({{"w", want}});
    Shape offset;
    for (std::int64_t dim = 0; dim < want.dim(); ++dim) {
      const bool whole = below(2) == 0;
      offset.push_back(whole ? 0 : below(shape[dim]));
      want = want.narrow(dim, offset[dim], shape[dim] - offset[dim] - (whole ? 0 : below(2)));
    }

    // Every second element of memory, in another dtype, beside neighbours that must stay zero.
    Shape doubled = want.sizes();
    doubled.push_back(2);
    const at::Tensor memory = at::zeros(doubled, at::kFloat);
    checkpoint.read({"w", shape, offset, memory.select(-1, 1)});
    ASSERT_TRUE(memory.select(-1, 1).equal(want.to(at::kFloat))) << shape << " at " << offset;
    ASSERT_FALSE(memory.select(-1, 0).any().item<bool>());
  }
}

TEST_F(Weights, ALargeBoxArrivesInPiecesAndNothingElseIsRead) {
  const Shape shape = {3, 4'000'001};
  const at::Tensor whole = counting(shape);
  const Checkpoint checkpoint = save({{"w", whole}});
  const at::Tensor view = at::zeros({2'500'001, 2}, at::kInt).t();

  const std::int64_t before = bytes_read();
  checkpoint.read({"w", shape, {1, 7}, view});
  const std::int64_t surplus = bytes_read() - before - view.numel() * 4;
  EXPECT_TRUE(view.equal(whole.narrow(0, 1, 2).narrow(1, 7, 2'500'001)));
  EXPECT_GE(surplus, 0);
  EXPECT_LT(surplus, 1 << 16);
}

TEST_F(Weights, UnalignedDataIsReadIntoAParameterThatNeedsGradients) {
  const std::string header = entry("a", "U8", "1", "0,1") + ',' + entry("b", "F32", "", "1,5");
  write("model.safetensors", safetensors('{' + header + '}', std::string("x\0\0\xc0\x3f", 5)));
  const at::Tensor view = at::zeros({}).requires_grad_();
  Checkpoint::open(folder).read({"b", {}, {}, view});
  EXPECT_EQ(view.item<float>(), 1.5F);
}

TEST_F(Weights, AShardMustFitItsTensor) {
  const Checkpoint checkpoint = save({{"w", counting({4})}});
  const at::Tensor view = at::zeros({2});
  EXPECT_THAT([&] { checkpoint.read({"v", {4}, {0}, view}); }, refuses(R"(no tensor "v")"));
  EXPECT_THAT([&] { checkpoint.read({"w", {2}, {0}, view}); }, refuses("as [4]"));
  for (const Shape& offset : {Shape{3}, Shape{-1}, Shape{INT64_MAX}, Shape{0, 0}}) {
    EXPECT_THROW(checkpoint.read({"w", {4}, offset, view}), UsageError) << offset;
  }
}

TEST_F(Weights, AFileThatChangesAfterOpeningIsRefused) {
  const Checkpoint checkpoint = save({{"w", counting({4})}});
  const auto reading = [&] { checkpoint.read({"w", {4}, {0}, at::zeros({4})}); };
  fs::last_write_time(file, fs::last_write_time(file) + std::chrono::seconds(1));
  EXPECT_THAT(reading, refuses("has changed"));
  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_THAT(reading, refuses("truncated"));
}

TEST_F(Weights, EveryDtypeAndNameSurvivesWriting) {
  NamedTensors tensors = {{"empty", at::zeros({0, 8})}};
  for (int i = 0; i <= static_cast<int>(DType::float64); ++i) {
    const at::ScalarType type = to_scalar_type(static_cast<DType>(i));
    tensors.emplace_back("\"é\n" + std::to_string(i), counting({3, 5}).to(type).t());
  }
  const Checkpoint checkpoint = save(tensors);
  for (const auto& [name, tensor] : tensors) {
    EXPECT_THAT(checkpoint.tensors(), ::testing::Contains(TensorSpec{
                                          name, to_dtype(tensor.scalar_type()), tensor.sizes()}));
    const at::Tensor view = at::zeros(tensor.sizes(), at::kDouble);
    checkpoint.read(Shard::whole(name, view));
    EXPECT_TRUE(view.equal(tensor.to(at::kDouble))) << name;
  }
}

TEST_F(Weights, AFailedWriteLeavesTheOldFileAndNothingElse) {
  const std::uint64_t old = save({{"old", counting({4})}}).fingerprint();
  const at::Tensor large = counting({10'000});
  EXPECT_THAT([&] { save({{"a", large}, {"a", large}}); }, refuses(R"("a" twice)"));

  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit full_disk{1000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &full_disk), 0);
  EXPECT_THAT([&] { save({{"a", large}}); }, refuses("cannot write " + file.string()));
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);

  EXPECT_EQ(Checkpoint::open(folder).fingerprint(), old);
  EXPECT_EQ(std::ranges::distance(fs::directory_iterator(folder)), 1);
}

}  // namespace
}  // namespace weightcast::checkpoint
