// Random shardings, strides, dtypes, layouts, hosts and sizes, through the public API.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "base/text.hpp"
#include "plan/dice.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

/// Every rank draws the same random numbers, and keeps its own part of the job.
class Scenario {
 public:
  Scenario(int seed, Schedule schedule, Mode mode) : dice_(seed), own_dice_((seed * 100) + rank()) {
    peer.options.schedule = schedule;
    peer.options.mode = mode;
    peer.options.bucket_bytes = dice_.pick<int>({24, 37, 64, 200, 4096});
    peer.options.ring_slots = dice_.pick<int>({2, 3, 8, 16});
    peer.options.max_open_bytes = dice_.pick<int>({0, 300, 1 << 30});
    peer.options.share_rings = seed % 2 == 1;
    const int host = own_dice_.between(0, 2);
    peer.tap->host = text("host", host);

    // The roles may overlap. Either may come first, but over a store rank 0 must train.
    const int trainers = dice_.between(1, size());
    const int first_rollout = dice_.between(0, std::min(trainers, size() - 1));
    const int place = dice_.one_in(2) || peer.options.transport == Transport::torch
                          ? rank()
                          : size() - 1 - rank();
    share_device(peer.options.share_rings && trainers == 1 ? host : rank());
    if (place < trainers) {
      peer.trainer = {.shards = {}, .ignore = {"*"}};
    }
    for (int count = dice_.between(1, 5); count > 0; --count) {
      add_tensor(text("t", count), trainers, place);
    }
    if (place >= first_rollout) {
      Dice replica(seed + own_dice_.between(1, 3));  // so that some ranks want the same
      for (int count = replica.between(1, 5); count > 0; --count) {
        add_parameter(replica);
      }
    }
    partial = dice_.pick(tensors_).name;
  }

  /// Whether the bytes between the elements of strided parameters are still poison.
  testing::AssertionResult neighbours_are_untouched() const {
    for (const auto& [view, storage] : strided_targets_) {
      const at::Tensor rest = to_host(storage).view(at::kByte).clone().view(storage.scalar_type());
      const auto width = static_cast<std::int64_t>(view.itemsize());
      const at::Tensor bytes = rest.view(at::kByte).view({-1, width});
      for (std::int64_t byte = 0; byte < width; ++byte) {
        std::vector<std::int64_t> strides = view.strides().vec();
        std::ranges::for_each(strides, [&](std::int64_t& stride) { stride *= width; });
        bytes.as_strided(view.sizes(), strides, (view.storage_offset() * width) + byte).fill_(0xFF);
      }
      if (auto same = same_bytes(rest, poisoned(rest.sizes(), to_dtype(rest.scalar_type())));
          !same) {
        return same;
      }
    }
    return testing::AssertionSuccess();
  }

  Peer peer;
  std::string partial;  ///< a tensor that no lossy layout fuses with another
  std::vector<std::shared_ptr<Reversed>> counted;

 private:
  void add_tensor(const std::string& name, int trainers, int place) {
    const TensorSpec tensor{name, static_cast<DType>(dice_.between(0, 11)), dice_.shape()};
    tensors_.push_back(tensor);
    for (int copies = dice_.between(1, 2); copies > 0; --copies) {
      for (const Box& box : dice_.partition(tensor.shape)) {
        const int holder = dice_.between(-1, trainers - 1);  // -1 for all of them
        if (place < trainers && (holder == place || holder < 0)) {
          const LocalTensor held = perhaps_wider(local(tensor, box), own_dice_);
          const bool on_gpu = own_dice_.one_in(2);
          peer.offer(held, strided(held.spec, own_dice_, on_gpu).first, on_gpu);
        }
      }
    }
  }

  void add_parameter(Dice& dice) {
    const TensorSpec tensor = dice.pick(tensors_);
    LocalTensor held = perhaps_wider(local(tensor, dice.box_in(tensor.shape)), dice);
    switch (dice.between(0, 2)) {
      case 0: {
        const bool on_gpu = dice.one_in(2);
        strided_targets_.push_back(strided(held.spec, dice, on_gpu));
        peer.want(held, strided_targets_.back().first, on_gpu);
        break;
      }
      case 1:
        counted.push_back(peer.want_reversed(held));
        break;
      default:
        peer.want_transposed(stacked(tensor.dtype, dice));
    }
  }

  /// One layer for each tensor of that dtype, with a box of it in the corner, and padding around.
  LocalTensor stacked(DType dtype, Dice& dice) const {
    LocalTensor stack{{"stack", dtype, {0, 7, 7}}, {}};
    for (const TensorSpec& tensor : tensors_) {
      if (tensor.dtype != dtype || tensor.shape.size() > 2) {
        continue;
      }
      const Box box = dice.box_in(tensor.shape);
      const std::int64_t layer = stack.spec.shape[0]++;
      const std::int64_t height = box.extent.size() == 2 ? box.extent[0] : 1;
      const std::int64_t width = box.extent.empty() ? 1 : box.extent[box.extent.size() - 1];
      stack.parts.push_back({tensor, box, {layer, 0, 0}});
      stack.padding.push_back({{layer, 0, width}, {1, height, 7 - width}});
      stack.padding.push_back({{layer, height, 0}, {1, 7 - height, 7}});
    }
    return stack;
  }

  static LocalTensor perhaps_wider(LocalTensor held, Dice& dice) {
    const bool is_narrow = held.spec.dtype == DType::bfloat16 || held.spec.dtype == DType::float16;
    if (dice.one_in(2) && is_narrow) {
      held.spec.dtype = DType::float32;
    }
    return held;
  }

  /// A view with its dimensions in any order, steps and an offset; and all of its storage.
  static std::pair<at::Tensor, at::Tensor> strided(const TensorSpec& spec, Dice& dice,
                                                   bool on_gpu) {
    std::vector<std::size_t> order(spec.shape.size());
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t i = 1; i < order.size() && dice.one_in(2); ++i) {
      std::swap(order[i], order[dice.between(0, i)]);
    }
    Shape strides = spec.shape;
    std::int64_t span = dice.pick<int>({1, 1, 2});
    for (const std::size_t dim : order | std::views::reverse) {
      strides[dim] = span;
      span *= std::max<std::int64_t>(spec.shape[dim], 1) + dice.pick<int>({0, 0, 1});
    }
    const int offset = dice.between(0, 3);
    const at::Tensor host = poisoned({offset + span}, spec.dtype);
    const at::Tensor storage = on_gpu ? to_device(host) : host;
    return {storage.as_strided(spec.shape, strides, offset), storage};
  }

  Dice dice_;
  Dice own_dice_;
  std::vector<TensorSpec> tensors_;
  std::vector<std::pair<at::Tensor, at::Tensor>> strided_targets_;
};

void check_scenario(int seed, Schedule schedule, Mode mode = Mode::in_place) {
  SCOPED_TRACE(text("seed ", seed));
  Scenario scenario(seed, schedule, mode);
  Peer& peer = scenario.peer;
  if (peer.rollout) {
    peer.rollout->stages_on_host = seed % 3 == 0;
  }
  peer.connect();
  int updates = 0;
  for (const Version version : {1, 2, 1}) {
    EXPECT_EQ(peer.update(version).version, version);
    EXPECT_TRUE(peer.holds(version));
    ++updates;
    for (const auto& layout : scenario.counted) {
      EXPECT_EQ(layout->restores, updates);
      EXPECT_EQ(layout->post_processes, updates);
    }
  }
  try {
    peer.update(3, {{scenario.partial}});
  } catch (const PlanError& error) {
    // If an engine did want an element of it, the next check fails.
    EXPECT_THAT(error.what(), testing::HasSubstr("names no tensor that an engine takes"));
  }
  EXPECT_TRUE(
      peer.holds([&](const Part& part) { return part.tensor.name == scenario.partial ? 3 : 1; }));
  peer.update(3);
  EXPECT_NO_THROW(peer.check());
  EXPECT_TRUE(scenario.neighbours_are_untouched());
  EXPECT_LE(peer.tap->largest_transfer, peer.options.bucket_bytes);
}

constexpr int kSeeds = 40;

TEST(Property, RelayedUpdatesEqualColdLoads) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    check_scenario(seed, Schedule::relay);
  }
}

TEST(Property, BroadcastUpdatesEqualColdLoads) {
  for (int seed = kSeeds; seed < 2 * kSeeds; ++seed) {
    check_scenario(seed, Schedule::broadcast);
  }
}

TEST(Property, StagedUpdatesEqualColdLoads) {
  for (int seed = 2 * kSeeds; seed < 3 * kSeeds; ++seed) {
    check_scenario(seed, seed % 4 < 2 ? Schedule::relay : Schedule::broadcast, Mode::staged);
  }
}

}  // namespace
}  // namespace weightcast::test
