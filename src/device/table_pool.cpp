#include "device/table_pool.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace weightcast::device {
namespace {

constexpr std::size_t kLeastCapacity = std::size_t{64} << 10U;

std::string_view as_key(std::span<const std::byte> table) {
  return {reinterpret_cast<const char*>(table.data()), table.size()};
}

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

std::size_t TablePool::room() const {
  return chunks_.empty() ? 0 : chunks_.back().capacity - chunks_.back().used;
}

void TablePool::download(cudaStream_t stream) const {
  for (const Chunk& chunk : chunks_) {
    if (chunk.used > 0) {
      chunk.part(0, chunk.used).download(stream);
    }
  }
}

void TablePool::zero_if_unused(const Chunk& chunk, cudaStream_t stream) {
  if (chunk.used == 0) {
    const Mirrored<std::byte> all = chunk.part(0, chunk.capacity);
    std::ranges::fill(all.pinned, std::byte{});
    all.upload(stream);
  }
}

Mirrored<std::byte> TablePool::take_bytes(std::size_t bytes) {
  Chunk& chunk = chunk_for(bytes);
  const std::size_t start = chunk.used;
  chunk.used += (bytes + kGranule - 1) / kGranule * kGranule;
  return chunk.part(start, bytes);
}

TablePool::Chunk& TablePool::chunk_for(std::size_t bytes) {
  const auto roomy = std::ranges::find_if(chunks_, [&](const Chunk& candidate) {
    return candidate.capacity - candidate.used >= bytes;
  });
  return roomy == chunks_.end() ? add_chunk(bytes) : *roomy;
}

TablePool::Chunk& TablePool::add_chunk(std::size_t bytes) {
  const std::size_t least = chunks_.empty() ? kLeastCapacity : 2 * chunks_.back().capacity;
  const std::size_t capacity = std::bit_ceil(std::max(bytes, least));
  return chunks_.emplace_back(Chunk{.pinned = allocate(gpu_, capacity, Memory::host),
                                    .gpu = allocate(gpu_, capacity, Memory::gpu),
                                    .capacity = capacity});
}

void TableCache::reserve(std::size_t bytes) {
  // One half holds the last batch. The other has room for the next, even if all its tables are new.
  pool_.reserve(2 * bytes);
  reserved_ = bytes;
}

void TableCache::begin_batch() {
  largest_batch_ = std::max(largest_batch_, std::exchange(batch_, 0));
  if (pool_.room() < reserved_ || held_ > 2 * largest_batch_) {
    replicas_.clear();
    pool_.reuse();
    held_ = 0;
  }
}

const std::byte* TableCache::keep(std::span<const std::byte> table, cudaStream_t stream) {
  batch_ += table.size();
  if (const auto found = replicas_.find(as_key(table)); found != replicas_.end()) {
    return found->second;
  }
  const Mirrored<std::byte> replica = pool_.take<std::byte>(table.size());
  held_ += table.size();
  std::ranges::copy(table, replica.pinned.begin());
  replica.upload(stream);
  replicas_.emplace(as_key(replica.pinned), replica.gpu);
  return replica.gpu;
}

}  // namespace weightcast::device
