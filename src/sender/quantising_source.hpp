// Supplies the bytes that a trainer rank sends in one pass over its shards, quantised if need be.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "sender/source.hpp"

namespace weightcast::sender {

class QuantisingSource {
 public:
  explicit QuantisingSource(int rank) : rank_(rank) {}

  /// Like `Source::bind`, but quantised copies read scratch memory, which lasts until the next
  /// call. GPU work is left on the current stream. Throws HookError for a NaN or an infinity.
  [[nodiscard]] std::vector<BoundCopy> bind(const Source& source,
                                            std::span<const plan::Copy> copies);

 private:
  /// Rows [begin, end) of a copy's crop, numbered consecutively across stacked matrices.
  struct Rows {
    plan::Copy copy{};
    std::int64_t begin = 0;
    std::int64_t end = 0;
    at::Tensor memory = {};
  };
  /// The result of `layouts::find_largest` for a copy's floats.
  struct Largest {
    plan::Copy copy;
    at::Tensor values;
  };

  /// The rows of blocks that the copy's run touches.
  [[nodiscard]] Rows cover(const Source& source, const plan::Copy& copy);
  /// Fills `rows` from row `first` on.
  void quantise(const Source& source, const Rows& rows, std::int64_t first);
  [[nodiscard]] at::Tensor largest_of(const Source& source, const plan::Copy& copy);

  int rank_;
  Tensors scratch_;
  Rows last_;  // kept because a bucket may end inside a row of blocks that the next one continues
  // By entry. They are kept because the crops of one matrix go to many ranks, in many buckets.
  std::multimap<plan::Index, Largest> largest_;
};

}  // namespace weightcast::sender
