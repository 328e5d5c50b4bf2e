#include "kernels/digest.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/digest_keys.hpp"
#include "kernels/move.hpp"

// The loader picks a clone before ThreadSanitizer has started, which crashes it.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define WEIGHTCAST_ALSO_FOR_AVX2 [[gnu::target_clones("avx2", "default")]]
#else
#define WEIGHTCAST_ALSO_FOR_AVX2
#endif

namespace weightcast::kernels {
namespace {

/// Shorter rows are quicker to pack together than to weigh one by one.
constexpr std::int64_t kLongRowBytes = 256;
/// Fits a second-level cache, yet holds enough rows of a transposed matrix for `pack` to tile them.
constexpr std::int64_t kScratchBytes = std::int64_t{512} << 10U;

/// The processor's own prefetching does not keep up with a loop that only reads.
constexpr std::int64_t kLanesAhead = 4 * kLanesPerPage;
constexpr std::int64_t kLanesPerCacheLine = 64 / kLaneBytes;

constexpr auto kLaneKeys = [] {
  std::array<Lane, kLanesPerPage> keys{};
  for (std::size_t lane = 0; lane < keys.size(); ++lane) {
    keys[lane] = lane_key(lane);
  }
  return keys;
}();

/// Whole lanes, from the box's lane `first`.
WEIGHTCAST_ALSO_FOR_AVX2 std::uint64_t weigh_lanes(const std::byte* bytes, std::int64_t first,
                                                   std::int64_t count) {
  std::uint64_t total = 0;
  for (std::int64_t lane = first; lane < first + count;) {
    const std::int64_t skipped = lane % kLanesPerPage;
    const std::int64_t lanes = std::min(kLanesPerPage - skipped, first + count - lane);
    const std::int64_t known = std::min(kLanesAhead + lanes, first + count - lane);
    for (std::int64_t i = kLanesAhead; i < known; i += kLanesPerCacheLine) {
      __builtin_prefetch(bytes + (i * kLaneBytes));
    }
    std::uint64_t in_page = 0;
    for (std::int64_t i = 0; i < lanes; ++i) {
      in_page += std::uint64_t{load<Lane>(bytes + (i * kLaneBytes))} * kLaneKeys[skipped + i];
    }
    total += in_page * page_key(lane);
    lane += lanes;
    bytes += lanes * kLaneBytes;
  }
  return total;
}

std::uint64_t weigh_part_of_lane(const std::byte* bytes, std::int64_t start, std::int64_t count) {
  if (count == 0) {
    return 0;
  }
  std::array<Lane, 1> padded{};
  std::memcpy(padded.data(), bytes, count);
  return weigh(padded, start);
}

/// Packed bytes, from the box's byte `start`.
std::uint64_t weigh_bytes(const std::byte* bytes, std::int64_t start, std::int64_t count) {
  const std::int64_t head = std::min((kLaneBytes - (start % kLaneBytes)) % kLaneBytes, count);
  const std::int64_t lanes = (count - head) / kLaneBytes;
  const std::int64_t tail = head + (lanes * kLaneBytes);
  return weigh_part_of_lane(bytes, start, head) +
         weigh_lanes(bytes + head, (start + head) / kLaneBytes, lanes) +
         weigh_part_of_lane(bytes + tail, start + tail, count - tail);
}

std::uint64_t weigh_in_place(const Copy& copy) {
  const std::int64_t size = copy.packed_size;
  const std::int64_t end = copy.first + copy.count;
  std::uint64_t total = 0;
  for (std::int64_t next = copy.first; next < end;) {
    const Place place = locate(copy, next);
    const std::int64_t count = std::min(copy.extent[0] - place.column, end - next);
    total += weigh_bytes(copy.origin + place.bytes, next * size, count * size);
    next += count;
  }
  return total;
}

std::uint64_t weigh_after_packing(const Copy& copy) {
  thread_local std::vector<std::byte> scratch(kScratchBytes);
  const std::int64_t end = copy.first + copy.count;
  // Whole rows if they fit, since only those are tiled.
  const std::int64_t room = kScratchBytes / copy.packed_size;
  const std::int64_t step = copy.extent[0] < room ? room - (room % copy.extent[0]) : room;
  std::uint64_t total = 0;
  Copy part = copy;
  for (part.offset = 0; part.first < end; part.first += part.count) {
    part.count = std::min(step - (part.first % step), end - part.first);
    pack({&part, 1}, scratch.data());
    total += weigh_bytes(scratch.data(), start_in_box(part), end_of(part));
  }
  return total;
}

}  // namespace

std::uint64_t digest(const Copy& copy) {
  const bool long_rows = copy.dims == 1 || copy.extent[0] * copy.packed_size >= kLongRowBytes;
  return length_term(copy) +
         (rows_are_packed(copy) && long_rows ? weigh_in_place(copy) : weigh_after_packing(copy));
}

}  // namespace weightcast::kernels
