// Descriptions of tensors, without their data. Nothing here needs LibTorch.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <ranges>
#include <string>
#include <vector>

namespace weightcast {

enum class DType : std::uint8_t {
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  float8_e4m3fn,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
};

/// Bytes per element.
[[nodiscard]] std::int64_t size_of(DType dtype);

inline constexpr std::size_t kMaxDims = 6;

/// Sizes, or an index, in at most `kMaxDims` dimensions. Converts to and from `at::IntArrayRef`.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<std::int64_t> values) { append(values); }
  template <std::ranges::range Range>
    requires std::integral<std::ranges::range_value_t<Range>>
  Shape(const Range& values) {  // NOLINT(google-explicit-constructor)
    append(values);
  }
  [[nodiscard]] static Shape zeros(std::size_t dims);

  /// Throws UsageError beyond `kMaxDims`.
  void push_back(std::int64_t value);

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const std::int64_t* data() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* begin() const { return data(); }
  [[nodiscard]] const std::int64_t* end() const { return data() + size_; }
  std::int64_t operator[](std::size_t dim) const { return values_[dim]; }
  std::int64_t& operator[](std::size_t dim) { return values_[dim]; }

  /// The product of the sizes: 1 for a scalar.
  [[nodiscard]] std::int64_t elements() const;

  bool operator==(const Shape&) const = default;

 private:
  void append(const auto& values) {
    for (const auto value : values) {
      push_back(static_cast<std::int64_t>(value));
    }
  }

  std::array<std::int64_t, kMaxDims> values_{};
  std::size_t size_ = 0;
};

/// The elements from `offset` up to `offset + extent`, in every dimension.
struct Box {
  Shape offset;
  Shape extent;

  [[nodiscard]] static Box whole(const Shape& shape) { return {Shape::zeros(shape.size()), shape}; }
  bool operator==(const Box&) const = default;
};

struct TensorSpec {
  std::string name;
  DType dtype = DType::bfloat16;
  Shape shape;

  [[nodiscard]] std::int64_t bytes() const { return shape.elements() * size_of(dtype); }
  bool operator==(const TensorSpec&) const = default;
};

struct Derived;

/// A box of one checkpoint tensor, and where a local tensor keeps it.
struct Part {
  /// As the Hugging Face checkpoint has it. A dtype other than the local tensor's declares a cast.
  TensorSpec tensor;
  Box box;
  /// The local index of the box's first element. A local tensor that stacks several checkpoint
  /// tensors has leading dimensions that the box lacks.
  Shape at;
  /// Set if `tensor` is made by quantising another of the trainer's: see weightcast/derived.hpp.
  std::shared_ptr<const Derived> derived = nullptr;
};

/// What a tensor does in the model, which decides the layouts that apply to it.
enum class Role : std::uint8_t {
  other,            ///< embeddings, heads, norms, biases and routers
  projection,       ///< the matrix of an attention or MLP layer
  latent_up,        ///< `kv_b_proj` in multi-head latent attention
  experts_gate_up,  ///< `w13`: [experts, 2 * intermediate, hidden]
  experts_down,     ///< `w2`: [experts, hidden, intermediate]
  scale,            ///< of the tensor listed before it, which is stored quantised
};

/// The rows that each head has in a `kv_b_proj`: those for keys, then those for values.
struct LatentHead {
  std::int64_t key_rows = 0;
  std::int64_t value_rows = 0;
};

/// A tensor as one rank holds it: sliced, fused, stacked or padded, but in no kernel's layout.
struct LocalTensor {
  TensorSpec spec;
  std::vector<Part> parts;
  /// Boxes of this tensor that hold zeros. With the parts, they cover it exactly once.
  std::vector<Box> padding = {};
  Role role = Role::other;
  LatentHead head = {};  ///< for `Role::latent_up`
};

std::ostream& operator<<(std::ostream& out, DType dtype);  ///< `bfloat16`, as torch spells it
std::ostream& operator<<(std::ostream& out, const Shape& shape);  ///< `[16, 8]`
std::ostream& operator<<(std::ostream& out, const Box& box);      ///< `[8:16, 0:8]`

}  // namespace weightcast
