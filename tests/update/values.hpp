// The oracle: every element has a value that depends on the version, its tensor's name and its
// global index. Nothing here uses the library's own index arithmetic.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "weightcast/options.hpp"
#include "weightcast/shard.hpp"

namespace weightcast::test {

/// Versions from this one on differ from version 1, and so from one another, in few elements.
inline constexpr Version kNudged = 1000;

/// A box of a tensor at some version. Floats are finite, so widening them loses nothing.
[[nodiscard]] at::Tensor values(const TensorSpec& tensor, const Box& box, Version version);

using VersionOf = std::function<Version(const Part&)>;

/// What a cold load would put in a local tensor.
[[nodiscard]] at::Tensor cold_load(const LocalTensor& local, const VersionOf& version_of);
[[nodiscard]] at::Tensor cold_load(const LocalTensor& local, Version version);

[[nodiscard]] at::Tensor narrowed(at::Tensor tensor, const Box& box);

/// New memory, with every byte 0xFF.
[[nodiscard]] at::Tensor poisoned(const Shape& shape, DType dtype);

[[nodiscard]] testing::AssertionResult same_bytes(const at::Tensor& found,
                                                  const at::Tensor& expected);

}  // namespace weightcast::test
