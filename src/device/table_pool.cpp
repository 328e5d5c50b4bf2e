#include "device/table_pool.hpp"

#include <algorithm>
#include <bit>

namespace weightcast::device {
namespace {

constexpr std::size_t kLeastCapacity = std::size_t{64} << 10U;
constexpr std::size_t kAlignment = alignof(std::max_align_t);

}  // namespace

void TablePool::reuse() {
  for (Chunk& chunk : chunks_) {
    chunk.used = 0;
  }
}

Mirrored<std::byte> TablePool::take_bytes(std::size_t bytes) {
  auto chunk = std::ranges::find_if(chunks_, [&](const Chunk& candidate) {
    return candidate.capacity - candidate.used >= bytes;
  });
  if (chunk == chunks_.end()) {
    const std::size_t least = chunks_.empty() ? kLeastCapacity : 2 * chunks_.back().capacity;
    const std::size_t capacity = std::bit_ceil(std::max(bytes, least));
    chunk = chunks_.insert(chunk, {.pinned = allocate(gpu_, capacity, Memory::host),
                                   .gpu = allocate(gpu_, capacity, Memory::gpu),
                                   .capacity = capacity});
  }
  const std::size_t start = chunk->used;
  chunk->used += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  return {{chunk->pinned.get() + start, bytes}, chunk->gpu.get() + start};
}

}  // namespace weightcast::device
