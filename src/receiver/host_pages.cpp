#include "receiver/host_pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <system_error>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"

namespace weightcast::receiver {
namespace {

using Range = std::span<std::byte>;

std::uintptr_t begin_of(Range range) { return reinterpret_cast<std::uintptr_t>(range.data()); }
std::uintptr_t end_of(Range range) { return begin_of(range) + range.size(); }
std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

/// Adds what `range` has between two addresses, if anything.
void add_part(Range range, std::uintptr_t begin, std::uintptr_t end, Ranges& ranges) {
  begin = std::max(begin, begin_of(range));
  end = std::min(end, end_of(range));
  if (begin < end) {
    ranges.push_back(range.subspan(begin - begin_of(range), end - begin));
  }
}

Ranges spans_of(const Tensors& tensors, bool releasable_only) {
  Ranges spans;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() && tensor.numel() > 0 &&
        (!releasable_only || (tensor.is_non_overlapping_and_dense() && !tensor.is_pinned()))) {
      spans.emplace_back(static_cast<std::byte*>(tensor.data_ptr()), span_bytes(tensor));
    }
  }
  std::ranges::sort(spans, {}, begin_of);

  Ranges merged;
  for (const Range span : spans) {
    if (merged.empty() || begin_of(span) > end_of(merged.back())) {
      merged.push_back(span);
    } else if (end_of(span) > end_of(merged.back())) {
      merged.back() = {merged.back().data(), end_of(span) - begin_of(merged.back())};
    }
  }
  return merged;
}

/// The address ranges that this process may write, and that no other process or file sees.
std::vector<std::pair<std::uintptr_t, std::uintptr_t>> private_mappings() {
  std::ifstream maps("/proc/self/maps");
  if (!maps) {
    throw UsageError("cannot read /proc/self/maps, which says what memory sleep may release");
  }
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> mappings;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  char dash = 0;
  for (std::string access, rest; maps >> std::hex >> begin >> dash >> end >> access;
       std::getline(maps, rest)) {
    if (access.starts_with("rw") && access.ends_with('p')) {
      mappings.emplace_back(begin, end);
    }
  }
  return mappings;
}

}  // namespace

Ranges own_pages(const Tensors& tensors) {
  const std::size_t page = page_size();
  const auto mappings = private_mappings();
  const auto mapping_end = [](const auto& mapping) { return mapping.second; };
  Ranges pages;
  for (const Range span : spans_of(tensors, true)) {
    const std::uintptr_t begin = (begin_of(span) + page - 1) / page * page;
    const std::uintptr_t end = end_of(span) / page * page;
    for (auto mapping = std::ranges::upper_bound(mappings, begin, {}, mapping_end);
         mapping != mappings.end() && mapping->first < end; ++mapping) {
      add_part(span, std::max(begin, mapping->first), std::min(end, mapping->second), pages);
    }
  }
  return pages;
}

Ranges bytes_within(const Ranges& pages, const Tensors& tensors) {
  Ranges common;
  for (const Range span : spans_of(tensors, false)) {
    for (auto run = std::ranges::upper_bound(pages, begin_of(span), {}, end_of);
         run != pages.end() && begin_of(*run) < end_of(span); ++run) {
      add_part(span, begin_of(*run), end_of(*run), common);
    }
  }
  return common;
}

void release(const Ranges& pages) {
  std::size_t stuck = 0;
  std::error_code reason;
  for (const Range run : pages) {
    if (madvise(run.data(), run.size(), MADV_DONTNEED) != 0) {
      reason = {errno, std::generic_category()};
      stuck += run.size();
    }
  }
  if (stuck > 0) {
    log::warn(text("sleep could not release ", stuck,
                   " bytes, which may be locked in memory: ", reason.message()));
  }
}

void regain(const Ranges& pages) {
  // Touching them now keeps the page faults out of the next update's pause.
  const std::size_t page = page_size();
  for (const Range run : pages) {
    for (std::size_t at = 0; at < run.size(); at += page) {
      *static_cast<volatile std::byte*>(&run[at]) = std::byte{0};
    }
  }
}

}  // namespace weightcast::receiver
