#include "device/table_pool.hpp"

#include <algorithm>
#include <bit>

namespace weightcast::device {
namespace {

constexpr std::size_t kLeastCapacity = std::size_t{64} << 10U;

}  // namespace

void TablePool::reuse() {
  for (Chunk& chunk : chunks_) {
    chunk.used = 0;
  }
}

void TablePool::reserve(std::size_t bytes) {
  if (bytes > (chunks_.empty() ? 0 : chunks_.back().capacity)) {
    add_chunk(bytes);
  }
}

Mirrored<std::byte> TablePool::take_bytes(std::size_t bytes) {
  const auto roomy = std::ranges::find_if(chunks_, [&](const Chunk& candidate) {
    return candidate.capacity - candidate.used >= bytes;
  });
  Chunk& chunk = roomy == chunks_.end() ? add_chunk(bytes) : *roomy;
  const std::size_t start = chunk.used;
  chunk.used += (bytes + kGranule - 1) / kGranule * kGranule;
  return {{chunk.pinned.get() + start, bytes}, chunk.gpu.get() + start};
}

TablePool::Chunk& TablePool::add_chunk(std::size_t bytes) {
  const std::size_t least = chunks_.empty() ? kLeastCapacity : 2 * chunks_.back().capacity;
  const std::size_t capacity = std::bit_ceil(std::max(bytes, least));
  return chunks_.emplace_back(Chunk{.pinned = allocate(gpu_, capacity, Memory::host),
                                    .gpu = allocate(gpu_, capacity, Memory::gpu),
                                    .capacity = capacity});
}

}  // namespace weightcast::device
