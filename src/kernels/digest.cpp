#include "kernels/digest.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/digest_keys.hpp"
#include "kernels/dot.hpp"
#include "kernels/move.hpp"
#include "kernels/scan_pages.hpp"

namespace weightcast::kernels {
namespace {

/// Shorter rows are quicker to pack together than to digest one by one.
constexpr std::int64_t kLongRowBytes = 256;
/// Fits a second-level cache, yet holds enough rows of a transposed matrix for `pack` to tile them.
constexpr std::int64_t kScratchBytes = std::int64_t{512} << 10U;

/// With shorter rows, too much of each would fall outside whole pages, to the slow path.
constexpr std::int64_t kLeastPagesPerRow = 2;

/// The processor's own prefetching does not keep up with these loops.
constexpr std::int64_t kLanesAhead = 4 * kLanesPerPage;

constexpr auto kLaneKeys = [] {
  std::array<Lane, kLanesPerPage> keys{};
  for (std::size_t lane = 0; lane < keys.size(); ++lane) {
    keys[lane] = lane_key(lane);
  }
  return keys;
}();

/// Packed bytes to digest, with an optional destination to copy them to or filter to mark them in.
struct Cursor {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  Marking* marking = nullptr;
  Stores stores = Stores::cached;

  Cursor operator+(std::int64_t bytes) const {
    return {from + bytes, to != nullptr ? to + bytes : nullptr, marking, stores};
  }
};

/// Digests whole lanes, starting at the box's lane `first`.
std::uint64_t weigh_lanes(Cursor at, std::int64_t first, std::int64_t count) {
  std::uint64_t total = 0;
  for (std::int64_t lane = first; lane < first + count;) {
    const std::int64_t skipped = lane % kLanesPerPage;
    const std::int64_t lanes = std::min(kLanesPerPage - skipped, first + count - lane);
    const std::int64_t ahead = std::min(kLanesAhead, first + count - lane - lanes);
    const Lanes page{at.from, &kLaneKeys[skipped], lanes, at.from + (ahead * kLaneBytes)};
    total +=
        (at.marking != nullptr ? dot_and_mark(page, *at.marking) : dot(page, at.to, at.stores)) *
        page_key(lane);
    lane += lanes;
    at = at + (lanes * kLaneBytes);
  }
  return total;
}

std::uint64_t weigh_part_of_lane(Cursor at, std::int64_t start, std::int64_t count) {
  if (count == 0) {
    return 0;
  }
  std::array<Lane, 1> padded{};
  std::memcpy(padded.data(), at.from, count);
  if (at.to != nullptr) {
    std::memcpy(at.to, padded.data(), count);
  }
  if (at.marking != nullptr) {
    at.marking->marks |= at.marking->filter.mark(padded[0]);
  }
  return weigh(padded, start);
}

/// Digests `count` bytes, starting at the box's byte `start`.
std::uint64_t weigh_bytes(Cursor at, std::int64_t start, std::int64_t count) {
  const std::int64_t head = std::min((kLaneBytes - (start % kLaneBytes)) % kLaneBytes, count);
  const std::int64_t lanes = (count - head) / kLaneBytes;
  const std::int64_t tail = head + (lanes * kLaneBytes);
  return weigh_part_of_lane(at, start, head) +
         weigh_lanes(at + head, (start + head) / kLaneBytes, lanes) +
         weigh_part_of_lane(at + tail, start + tail, count - tail);
}

/// `cursor_for` is given each row's place in the tensor, and its offset in the bucket.
std::uint64_t weigh_rows(const Copy& copy, const auto& cursor_for) {
  const std::int64_t size = copy.packed_size;
  const std::int64_t end = copy.first + copy.count;
  std::uint64_t total = 0;
  for (std::int64_t next = copy.first; next < end;) {
    const Place place = locate(copy, next);
    const std::int64_t count = std::min(copy.extent[0] - place.column, end - next);
    const std::int64_t offset = copy.offset + ((next - copy.first) * size);
    total += weigh_bytes(cursor_for(copy.origin + place.bytes, offset), next * size, count * size);
    next += count;
  }
  return total;
}

std::uint64_t weigh_after_packing(const Copy& copy, Marking* marking) {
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
    total += weigh_bytes({scratch.data(), nullptr, marking}, start_in_box(part), end_of(part));
  }
  return total;
}

std::uint64_t digest_and_mark(const Copy& copy, Marking* marking) {
  const auto in_place = [&](const std::byte* row, std::int64_t /*offset*/) {
    return Cursor{row, nullptr, marking};
  };
  return length_term(copy) +
         (has_long_rows(copy) ? weigh_rows(copy, in_place) : weigh_after_packing(copy, marking));
}

Scan scan_exactly(const Copy& copy) {
  Marking marking{filter_of(copy)};
  const std::uint64_t sum = digest_and_mark(copy, marking.filter.is_on() ? &marking : nullptr);
  return {sum, marking.filter.suspects(marking.marks) ? classify(copy, 0, copy.count) : 0};
}

}  // namespace

bool has_long_rows(const Copy& copy) {
  return rows_are_packed(copy) &&
         (copy.dims == 1 || copy.extent[0] * copy.packed_size >= kLongRowBytes);
}

std::uint64_t digest(const Copy& copy) { return digest_and_mark(copy, nullptr); }

Scan scan(const Copy& copy) {
  const std::int64_t per_page = kLanesPerPage * kLaneBytes / copy.packed_size;
  if (copy.extent[0] < kLeastPagesPerRow * per_page || !can_scan_pages(copy)) {
    return scan_exactly(copy);
  }
  Scan total;
  Copy rest = copy;  // what `scan_pages` has not taken, which begins at its `first`
  const auto take_rest = [&](std::int64_t end) {
    rest.count = end - rest.first;
    const Scan part = rest.count > 0 ? scan_exactly(rest) : Scan();
    total = {total.digest + part.digest, total.flaws | part.flaws};
  };
  const std::int64_t end = copy.first + copy.count;
  for (std::int64_t next = copy.first; next < end;) {
    const std::int64_t row_end = std::min(next + copy.extent[0] - locate(copy, next).column, end);
    const std::int64_t page = (next + per_page - 1) / per_page;
    Copy pages = copy;
    pages.first = page * per_page;
    pages.count = (row_end / per_page * per_page) - pages.first;
    next = row_end;
    if (pages.count <= 0) {
      continue;
    }
    const std::byte* from = copy.origin + locate(copy, pages.first).bytes;
    if (const auto sum = scan_pages(copy, from, page, pages.count / per_page)) {
      take_rest(pages.first);
      total.digest += *sum + length_term(pages);
      rest.first = pages.first + pages.count;
    }
  }
  take_rest(end);
  return total;
}

std::uint64_t move_and_digest(Direction direction, const Copy& copy, std::byte* bucket,
                              Stores stores) {
  return length_term(copy) + weigh_rows(copy, [&](std::byte* row, std::int64_t offset) {
           return direction == Direction::pack ? Cursor{row, bucket + offset, nullptr, stores}
                                               : Cursor{bucket + offset, row, nullptr, stores};
         });
}

}  // namespace weightcast::kernels
