// Supplies the bytes that a trainer rank sends in one pass over its shards, quantised if need be.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "binding/digest_sums.hpp"
#include "layout/gpu_quantiser.hpp"
#include "sender/source.hpp"

namespace weightcast::sender {

class QuantisingSource {
 public:
  explicit QuantisingSource(int rank) : rank_(rank) {}

  /// Like `Source::bind`, but quantised copies read scratch memory, which lasts until the next
  /// call. GPU work is left on the current stream. Throws HookError for a NaN or an infinity, and
  /// so waits for a GPU that quantises.
  [[nodiscard]] std::vector<BoundCopy> bind(const Source& source,
                                            std::span<const plan::Copy> copies);

  /// Fills the op's bucket. Its digest is added to `sum`, and the share of it that is of codes and
  /// scales to `quantised`. A GPU's kernel writes those straight into the slot, and nothing waits
  /// for it, so `confirm_finite` must follow before any commit.
  void pack(const Source& source, const plan::BucketOp& op, device::Slot& slot, DigestSums& sums,
            std::uint64_t& sum, std::uint64_t& quantised);
  /// Throws HookError if the kernel has met a NaN or an infinity. It waits for the current stream.
  void confirm_finite();

 private:
  /// A bucket that the kernel can write.
  struct Bucket {
    const plan::BucketOp& op;
    std::byte* data;
    std::uint64_t* sum;  ///< on the GPU; gains the digest of each written copy times its `key_of`
  };
  /// The copies that the kernel has not put in a bucket, and the index of each among all.
  struct Unwritten {
    std::vector<BoundCopy> copies;
    std::vector<std::size_t> indices;

    void add(std::size_t index, BoundCopy copy) {
      copies.push_back(std::move(copy));
      indices.push_back(index);
    }
  };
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

  [[nodiscard]] bool uses_kernel(const Source& source, const plan::Copy& copy) const;
  /// Without a bucket, the kernel writes to scratch memory.
  [[nodiscard]] Unwritten make(const Source& source, std::span<const plan::Copy> copies,
                               const Bucket* bucket);
  [[nodiscard]] layouts::GpuQuantiser::Output output_of(const Source& source,
                                                        const plan::Copy& copy,
                                                        const Bucket* bucket);

  /// The rows of blocks that the copy's run touches.
  [[nodiscard]] Rows cover(const Source& source, const plan::Copy& copy);
  /// Fills `rows` from row `first` on.
  void quantise(const Source& source, const Rows& rows, std::int64_t first);
  [[nodiscard]] at::Tensor largest_of(const Source& source, const plan::Copy& copy);

  int rank_;
  layouts::GpuQuantiser gpu_;
  Tensors scratch_;
  Rows last_;  // kept because a bucket may end inside a row of blocks that the next one continues
  // By entry. They are kept because the crops of one matrix go to many ranks, in many buckets.
  std::multimap<plan::Index, Largest> largest_;
};

}  // namespace weightcast::sender
