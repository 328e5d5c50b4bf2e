// The properties that every sharding has, checked element by element.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <set>

#include "model/samples.hpp"

namespace weightcast::samples {

/// Counts how often each element of a tensor is covered.
class Tally {
 public:
  explicit Tally(const Shape& shape) : shape_(shape), counts_(shape.elements()) {}

  /// `extent` may lack leading dimensions.
  void add(const Shape& offset, const Shape& extent) {
    ASSERT_EQ(offset.size(), shape_.size());
    ASSERT_GT(extent.elements(), 0);
    const std::size_t leading = shape_.size() - extent.size();
    for (std::int64_t element = 0; element < extent.elements(); ++element) {
      std::int64_t rest = element;
      std::int64_t flat = 0;
      std::int64_t stride = 1;
      for (std::size_t dim = shape_.size(); dim-- > 0;) {
        const std::int64_t size = dim < leading ? 1 : extent[dim - leading];
        const std::int64_t index = offset[dim] + (rest % size);
        ASSERT_TRUE(index >= 0 && index < shape_[dim]);
        flat += index * stride;
        stride *= shape_[dim];
        rest /= size;
      }
      ++counts_[flat];
    }
  }

  /// How often every element is covered, or -1 if they differ.
  [[nodiscard]] int times() const {
    const auto [least, most] = std::ranges::minmax(counts_);
    return least == most ? least : -1;
  }

 private:
  Shape shape_;
  std::vector<int> counts_;
};

inline void expect_tiled(const LocalTensor& local) {
  Tally tally(local.spec.shape);
  for (const Part& part : local.parts) {
    tally.add(part.at, part.box.extent);
  }
  for (const Box& box : local.padding) {
    tally.add(box.offset, box.extent);
  }
  EXPECT_EQ(tally.times(), 1) << local.spec.name;
}

/// Expects every local tensor to be tiled once, and the ranks together to hold every element of a
/// checkpoint tensor equally often. Returns how often, by name.
inline std::map<std::string, int> expect_sound(const Model& model, int ranks, const auto& held_by) {
  std::map<std::string, std::pair<TensorSpec, Tally>> tallies;
  for (const TensorSpec& tensor : model.tensors()) {
    EXPECT_TRUE(tallies.try_emplace(tensor.name, tensor, Tally(tensor.shape)).second);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    std::set<std::string> names;
    for (const LocalTensor& local : held_by(rank)) {
      EXPECT_TRUE(names.insert(local.spec.name).second) << local.spec.name;
      expect_tiled(local);
      for (const Part& part : local.parts) {
        auto& [tensor, tally] = tallies.at(part.tensor.name);
        EXPECT_TRUE(part.tensor == tensor) << tensor.name;
        tally.add(part.box.offset, part.box.extent);
      }
    }
  }
  std::map<std::string, int> copies;
  for (const auto& [name, entry] : tallies) {
    copies[name] = entry.second.times();
    EXPECT_GE(copies[name], 1) << name;
  }
  return copies;
}

inline std::map<std::string, int> expect_sound(const Model& model, const TrainerSizes& sizes) {
  return expect_sound(model, sizes.ranks(),
                      [&](int rank) { return model.trainer_tensors(sizes, rank); });
}

inline std::map<std::string, int> expect_sound(const Model& model, const RolloutSizes& sizes) {
  return expect_sound(model, sizes.ranks_per_engine(),
                      [&](int rank) { return model.rollout_tensors(sizes, rank); });
}

}  // namespace weightcast::samples
