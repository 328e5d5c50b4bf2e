// Values as people type them, and as the command shows them. Parsers throw UsageError.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/model.hpp"
#include "weightcast/options.hpp"

namespace weightcast::cli {

/// Trimmed, and in lower case.
[[nodiscard]] std::string parse_word(std::string_view typed);
/// The words between commas.
[[nodiscard]] std::vector<std::string> parse_list(std::string_view typed);
[[nodiscard]] std::int64_t parse_integer(std::string_view typed, std::int64_t least,
                                         std::int64_t most);

/// `4096`, `64m`, `64 MiB`, `1.5GiB` or `64MB`. Only the last is in powers of ten.
[[nodiscard]] std::int64_t parse_bytes(std::string_view typed);
/// Bytes a second, from `400gbit`, `400 Gb/s`, `400G` or `50GB/s`.
[[nodiscard]] double parse_rate(std::string_view typed);
/// `30`, `2.5s`, `500ms`, `10min` or `1h`.
[[nodiscard]] Seconds parse_seconds(std::string_view typed);

/// `tp=2,pp=2` or `TP = 2, pp = 2`.
[[nodiscard]] TrainerSizes parse_trainer(std::string_view typed);
[[nodiscard]] RolloutSizes parse_rollout(std::string_view typed);

[[nodiscard]] std::string join(const auto& items, std::string_view separator) {
  std::string list;
  for (const auto& item : items) {
    list.append(list.empty() ? "" : separator).append(item);
  }
  return list;
}

/// The sizes that are not 1, as they would be typed.
[[nodiscard]] std::string format_sizes(const TrainerSizes& sizes);
[[nodiscard]] std::string format_sizes(const RolloutSizes& sizes);
[[nodiscard]] std::string format_bytes(std::int64_t bytes);
[[nodiscard]] std::string format_rate(double bytes_per_second);
[[nodiscard]] std::string format_seconds(double seconds);
/// "rank 3", or "ranks 0-2, 5", from numbers in ascending order. A long list is cut short.
[[nodiscard]] std::string format_numbers(std::string_view noun, const std::vector<int>& numbers);

}  // namespace weightcast::cli
