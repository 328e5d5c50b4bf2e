#include "kernels/patch.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/digest.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace weightcast::kernels {
namespace {

constexpr std::uint32_t kLineBytes = 64;
constexpr std::uint32_t kLinesPerTile = kPatchTileBytes / kLineBytes;
/// The processor's own prefetching stops at each page.
constexpr std::size_t kBytesAhead = 2048;

/// The sample is judged after each stretch of this many bytes, which is enough to recognise a
/// bucket with few changes.
constexpr std::uint32_t kBytesPerBound = 1024;

/// The digest is taken after this many tiles. They are still in the cache then, and prefetching
/// seldom has to restart.
constexpr std::uint32_t kTilesPerDigest = 8;

#ifdef __x86_64__
[[gnu::target("bmi,bmi2,lzcnt"), gnu::flatten]] auto run_with_bmi(const auto& work) {
  return work();
}
#endif

/// Runs `work` with the processor's quickest instructions for shifts and for counting bits.
auto run_on_bits(const auto& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("bmi2")) {
    return run_with_bmi(work);
  }
#endif
  return work();
}

/// A bit for the first byte of each value that differs, in at most a line.
template <typename Value>
std::uint64_t compare(const std::byte* first, const std::byte* second, std::size_t bytes) {
  std::uint64_t differing = 0;
#ifdef __SSE2__
  if (bytes == kLineBytes) {
    for (std::size_t at = 0; at < kLineBytes; at += sizeof(__m128i)) {
      const auto one = load<__m128i>(first + at);
      const auto other = load<__m128i>(second + at);
      __m128i equal;
      if constexpr (sizeof(Value) == 1) {
        equal = _mm_cmpeq_epi8(one, other);
      } else if constexpr (sizeof(Value) == 2) {
        equal = _mm_cmpeq_epi16(one, other);
      } else {
        equal = _mm_cmpeq_epi32(one, other);
      }
      differing |= static_cast<std::uint64_t>(_mm_movemask_epi8(equal)) << at;
    }
    return ~differing & (UINT64_MAX / ((1U << sizeof(Value)) - 1));
  }
#endif
  for (std::size_t at = 0; at < bytes; at += sizeof(Value)) {
    differing |= std::uint64_t{load<Value>(first + at) != load<Value>(second + at)} << at;
  }
  return differing;
}

/// Returns a lower bound on the bits that encode these changes. Each takes at least its width, and
/// the closing bits of two unary numbers.
template <typename Value>
std::size_t least_bits(const std::byte* present, const std::byte* base, std::size_t bytes) {
  std::size_t bits = 0;
  for (std::size_t at = 0; at < bytes; at += sizeof(Value)) {
    const auto old = load<Value>(base + at);
    const auto next = load<Value>(present + at);
    bits += (Change::between(0, old, next).width + 2) * std::uint32_t{old != next};
  }
  return bits;
}

/// Keeps memory busy while the processor works on bits, by fetching the next tile.
class Prefetcher {
 public:
  Prefetcher(const std::byte* next, std::size_t bytes)
      : next_(next), bytes_(std::min<std::size_t>(bytes, kPatchTileBytes)) {}

  void fetch_line() {
    __builtin_prefetch(next_ + std::min(fetched_, bytes_), 0, 2);
    fetched_ += kLineBytes;
  }

 private:
  const std::byte* next_;
  std::size_t bytes_;
  std::size_t fetched_ = 0;
};

/// The tile's elements, as a run of their own.
Copy run_of(const PatchTile& tile, Copy run) {
  run.first += tile.start / run.packed_size;
  run.count = tile.bytes / run.packed_size;
  return run;
}

/// Where the tensor holds the tile just as it is packed, or null.
std::byte* find_dense(const PatchTile& tile, const Copy& run) {
  const Copy own = run_of(tile, run);
  const Place place = locate(own, own.first);
  const bool is_dense = rows_are_packed(own) && place.column + own.count <= own.extent[0];
  return is_dense ? own.origin + place.bytes : nullptr;
}

/// `address_of` is given each changed value's offset in the tile.
template <typename Value>
void apply_code(const CodedTile coded, std::uint32_t values, auto address_of) {
  CodeBits at = coded.first;
  Change change{};
  std::uint64_t position = 0;
  for (std::uint32_t left = coded.code.changes;
       left > 0 && coded.code.read(coded.words, at, change); --left) {
    position += change.gap;
    if (position >= values) {
      return;
    }
    change.apply_to<Value>(address_of(static_cast<std::uint32_t>(position++ * sizeof(Value))));
  }
}

template <typename Value>
void apply_tile(const CodedTile& coded, const PatchTile& tile, const Copy& run) {
  if (std::byte* dense = find_dense(tile, run)) {
    const std::size_t rest = run.dims == 1 ? (run.count * run.packed_size) - tile.start : 0;
    Prefetcher ahead(dense + tile.bytes, std::max<std::size_t>(rest, tile.bytes) - tile.bytes);
    apply_code<Value>(coded, tile.values(), [&](std::uint32_t at) {
      ahead.fetch_line();
      ahead.fetch_line();
      ahead.fetch_line();
      return dense + at;
    });
    return;
  }
  // The bytes of the run, up to `end`, that follow one another in the tensor from `row` on.
  std::byte* row = nullptr;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  apply_code<Value>(coded, tile.values(), [&](std::uint32_t in_tile) {
    const std::uint32_t at = tile.start + in_tile;
    if (!rows_are_packed(run)) {
      return address_in(run, at);
    }
    if (at >= end) {
      const std::int64_t element = at >> highest_one(run.packed_size);
      const Place place = locate(run, run.first + element);
      row = run.origin + place.bytes;
      begin = element * run.packed_size;
      end = begin + ((run.extent[0] - place.column) * run.packed_size);
    }
    return row + (at - begin);
  });
}

}  // namespace

std::vector<PatchRun> number_tiles(std::span<const Copy> copies) {
  std::vector<PatchRun> runs;
  runs.reserve(copies.size());
  for (const Copy& copy : copies) {
    const bool repeats = !runs.empty() && runs.back().copy.offset == copy.offset;
    runs.push_back({copy, repeats ? runs.back().first_tile : count_tiles(runs)});
  }
  return runs;
}

std::optional<std::size_t> PatchMaker::make(std::span<const Copy> copies, std::byte* base,
                                            std::span<std::byte> patch,
                                            std::span<std::uint64_t> digests) {
  changes_.resize(kPatchTileBytes);
  code_.resize(patch_words(UINT16_MAX));
  const Sample sample = take_sample(copies, base, patch.size());
  if (sample.surely_overflows) {
    pack(copies, base, digests);
    return std::nullopt;
  }
  const std::vector<PatchRun> runs = number_tiles(copies);
  const std::size_t directory = count_tiles(runs) * sizeof(CodeLength);
  std::size_t length = directory;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const Copy& copy = runs[i].copy;
    const Copy kept = as_packed(copy, base);
    const std::byte* present = packed_bytes(copy, i == 0 ? sample.elements_packed : 0);
    digests[i] = 0;
    for (std::uint32_t index = 0; index < count_tiles(copy); ++index) {
      const PatchTile tile = tile_of(copy, index);
      std::byte* old = base + copy.offset + tile.start;
      if (length > std::max(patch.size(), directory)) {
        std::memcpy(old, present + tile.start, tile.bytes);
      } else {
        const std::span<const std::byte> code = with_value_type(tile, [&](auto value) {
          const std::size_t rest = (copy.count * copy.packed_size) - tile.start;
          return run_on_bits(
              [&] { return encode<decltype(value)>(tile, present + tile.start, old, rest); });
        });
        if (length + code.size() <= patch.size()) {
          store(&patch[(runs[i].first_tile + index) * sizeof(CodeLength)],
                static_cast<CodeLength>(code.size()));
          std::ranges::copy(code, patch.subspan(length).begin());
        }
        length += code.size();
      }
      digests[i] += digest(run_of(tile, kept));
    }
  }
  if (length == directory) {
    return 0;
  }
  return length <= patch.size() ? std::optional(length) : std::nullopt;
}

PatchMaker::Sample PatchMaker::take_sample(std::span<const Copy> copies, const std::byte* base,
                                           std::size_t room) {
  std::size_t bits = 0;
  std::size_t bytes_seen = 0;
  for (const Copy& copy : copies) {
    for (std::uint32_t index = 0; index < count_tiles(copy); ++index) {
      const PatchTile tile = tile_of(copy, index);
      const Copy own = run_of(tile, copy);
      const std::byte* present = packed_bytes(own);
      const bool is_first = bytes_seen == 0;
      const std::byte* old = base + copy.offset + tile.start;
      for (std::uint32_t at = 0; at < tile.bytes; at += kBytesPerBound) {
        const std::uint32_t bytes = std::min(kBytesPerBound, tile.bytes - at);
        bits += with_value_type(tile, [&](auto value) {
          return run_on_bits(
              [&] { return least_bits<decltype(value)>(present + at, old + at, bytes); });
        });
        bytes_seen += bytes;
        if (bits / 8 > room || bits / 8 < bytes_seen / 2) {
          return {.surely_overflows = bits / 8 > room, .elements_packed = is_first ? own.count : 0};
        }
      }
    }
  }
  return {};
}

const std::byte* PatchMaker::packed_bytes(const Copy& copy, std::int64_t elements_packed) {
  if (copy.dims == 1 && rows_are_packed(copy)) {
    return address_in(copy, 0);
  }
  Copy rest = copy;
  rest.first += elements_packed;
  rest.count -= elements_packed;
  rest.offset = elements_packed * copy.packed_size;
  if (rest.count > 0) {
    packed_.resize(std::max<std::size_t>(packed_.size(), end_of(rest)));
    pack({&rest, 1}, packed_.data());
  }
  return packed_.data();
}

template <typename Value>
std::span<const std::byte> PatchMaker::encode(const PatchTile& tile, const std::byte* present,
                                              std::byte* base, std::size_t rest) {
  // Changes fall at random, so a branch on them would be mispredicted. None of these loops has one.
  std::array<std::uint64_t, kLinesPerTile> differing;
  std::array<std::uint32_t, kLinesPerTile> starts;
  const std::uint32_t bytes = tile.bytes;
  std::size_t lines = 0;
  for (std::uint32_t at = 0; at < bytes; at += kLineBytes) {
    __builtin_prefetch(base + std::min(at + kBytesAhead, rest));
    __builtin_prefetch(present + std::min(at + kBytesAhead, rest));
    const std::uint64_t own =
        compare<Value>(present + at, base + at, std::min(kLineBytes, bytes - at));
    differing[lines] = own;
    starts[lines] = at;
    lines += own != 0 ? 1 : 0;
  }
  if (lines == 0) {
    return {};
  }

  const std::size_t fetched = std::min(bytes + kBytesAhead, rest);
  Prefetcher next_base(base + fetched, rest - fetched);
  Prefetcher next_present(present + fetched, rest - fetched);
  const auto fetch_lines = [&] {
    next_base.fetch_line();
    next_present.fetch_line();
  };
  Change* const first = changes_.data();
  Change* last = first;
  std::uint32_t widths = 0;
  for (std::uint32_t line = 0, next = 0; line < lines; ++last) {
    fetch_lines();
    const std::uint64_t own = differing[line];
    const std::uint32_t at = starts[line] + lowest_one(own);
    differing[line] = own & (own - 1);
    line += (own & (own - 1)) == 0 ? 1 : 0;
    const auto position = static_cast<std::uint32_t>(at / sizeof(Value));
    const auto value = load<Value>(present + at);
    *last = Change::between(position - next, load<Value>(base + at), value);
    widths += last->width;
    store(base + at, value);
    next = position + 1;
  }

  const std::span changes(first, last);
  const TileCode code = TileCode::choose(tile, changes.size(), widths);
  CodeBits total;
  for (const Change& change : changes) {
    const CodeBits bits = code.bits_of(change);
    total = {total.unary + bits.unary, total.binary + bits.binary};
  }
  const std::uint32_t length = TileCode::length_of(total);
  PatchWord* const words = code_.data();
  std::fill_n(words, patch_words(length), 0);
  code.write_header(words);
  CodeBits at{TileCode::kHeaderBits, 8 * length};
  for (const Change& change : changes) {
    fetch_lines();
    code.write(change, words, at);
  }
  return std::as_bytes(std::span(code_)).first(length);
}

std::uint64_t apply_patch(const Patch& patch, const PatchRun& run) {
  std::uint64_t before = 0;
  for (std::uint32_t tile = 0; tile < run.first_tile; ++tile) {
    before += patch.length_of(tile);
  }
  std::uint64_t sum = 0;
  Copy undigested = run.copy;
  for (std::uint32_t index = 0, tiles = count_tiles(run.copy); index < tiles; ++index) {
    const PatchTile tile = tile_of(run.copy, index);
    const std::uint32_t length = patch.length_of(run.first_tile + index);
    const CodedTile coded = patch.open(tile, length, before);
    with_value_type(tile, [&](auto value) {
      run_on_bits([&] { apply_tile<decltype(value)>(coded, tile, run.copy); });
    });
    before += length;
    // A run without long rows is packed to be digested, which is quickest in large parts.
    if (index + 1 == tiles || ((index + 1) % kTilesPerDigest == 0 && has_long_rows(run.copy))) {
      const Copy own = run_of(tile, run.copy);
      undigested.count = own.first + own.count - undigested.first;
      sum += digest(undigested);
      undigested.first += undigested.count;
    }
  }
  return sum;
}

}  // namespace weightcast::kernels
