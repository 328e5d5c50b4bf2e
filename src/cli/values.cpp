#include "cli/values.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <map>
#include <ranges>
#include <set>
#include <span>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

std::string_view trim(std::string_view typed) {
  constexpr std::string_view kSpace = " \t\r\n";
  typed.remove_prefix(std::min(typed.find_first_not_of(kSpace), typed.size()));
  return typed.substr(0, typed.find_last_not_of(kSpace) + 1);
}

struct Quantity {
  double number = std::nan("");  ///< NaN unless the text begins with a number
  std::string unit;              ///< in lower case

  explicit Quantity(std::string_view typed) {
    typed = trim(typed);
    const char* rest = std::from_chars(typed.data(), typed.data() + typed.size(), number).ptr;
    unit = parse_word(typed.substr(rest - typed.data()));
  }

  /// Returns the quantity in the base unit of one of CLI11's unit parsers, or NaN if that does not
  /// know the unit. CLI11 converts only the unit, because it would refuse the fraction in 1.5GiB,
  /// read 010 as octal, and round other numbers to six digits.
  [[nodiscard]] double convert(const CLI::AsNumberWithUnit& units) const {
    if (unit.starts_with('e')) {
      return std::nan("");  // CLI11 would read 1e, a slip for 1e9, as an exbibyte.
    }
    try {
      std::string factor = "1 " + unit;
      return units(factor).empty() ? number * std::stod(factor) : std::nan("");
    } catch (const CLI::ValidationError&) {
      return std::nan("");
    }
  }

  /// Returns whether the unit had one of these endings, which is then replaced.
  bool replace_ending(std::initializer_list<std::string_view> endings, std::string_view by) {
    for (const std::string_view ending : endings) {
      if (unit.ends_with(ending)) {
        unit.replace(unit.size() - ending.size(), ending.size(), by);
        return true;
      }
    }
    return false;
  }
};

template <typename Sizes>
using Key = std::pair<std::string_view, int Sizes::*>;

constexpr auto kTrainerKeys = std::to_array<Key<TrainerSizes>>({
    {"tp", &TrainerSizes::tp},
    {"pp", &TrainerSizes::pp},
    {"vpp", &TrainerSizes::vpp},
    {"dp", &TrainerSizes::dp},
    {"ep", &TrainerSizes::ep},
    {"etp", &TrainerSizes::etp},
    {"first_layers", &TrainerSizes::first_layers},
    {"last_layers", &TrainerSizes::last_layers},
});

constexpr auto kRolloutKeys = std::to_array<Key<RolloutSizes>>({
    {"tp", &RolloutSizes::tp},
    {"pp", &RolloutSizes::pp},
    {"dp", &RolloutSizes::dp},
    {"ep", &RolloutSizes::ep},
    {"replicas", &RolloutSizes::replicas},
});

template <typename Sizes>
Sizes parse_sizes(std::string_view typed, std::span<const Key<Sizes>> keys) {
  Sizes sizes;
  std::set<std::string> seen;
  for (const std::string& item : parse_list(typed)) {
    const std::size_t equals = item.find('=');
    if (equals == std::string::npos) {
      throw UsageError(text("'", item, "' is not a size such as tp=2"));
    }
    const std::string name = parse_word(item.substr(0, equals));
    const auto key = std::ranges::find(keys, name, &Key<Sizes>::first);
    if (key == keys.end()) {
      const std::string known = join(std::views::keys(keys), ", ");
      throw UsageError(text("unknown size '", name, "'; the sizes are ", known));
    }
    if (!seen.insert(name).second) {
      throw UsageError(text(name, " is given twice"));
    }
    try {
      sizes.*key->second = static_cast<int>(parse_integer(item.substr(equals + 1), 1, kMaxRanks));
    } catch (const UsageError& error) {
      throw UsageError(text("for ", name, ", ", error.what()));
    }
  }
  return sizes;
}

template <typename Sizes>
std::string format_keys(const Sizes& sizes, std::span<const Key<Sizes>> keys) {
  std::string list;
  for (const auto& [name, member] : keys) {
    if (sizes.*member != Sizes().*member) {
      list += text(list.empty() ? "" : ",", name, '=', sizes.*member);
    }
  }
  return list.empty() ? "tp=1" : list;
}

/// Shows three or four digits, in the largest unit in which the value is at least 1.
std::string format_scaled(double value, double step, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= step && unit + 1 != units.end(); ++unit) {
    value /= step;
  }
  const int decimals = (value < 10 ? 1 : 0) + (value < 100 ? 1 : 0);
  return text(std::fixed, std::setprecision(value == std::floor(value) ? 0 : decimals), value, ' ',
              *unit);
}

}  // namespace

std::string parse_word(std::string_view typed) {
  std::string word(trim(typed));
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  return word;
}

std::vector<std::string> parse_list(std::string_view typed) {
  std::vector<std::string> words;
  std::istringstream items{std::string(typed)};
  for (std::string item; std::getline(items, item, ',');) {
    if (!trim(item).empty()) {
      words.push_back(parse_word(item));
    }
  }
  if (words.empty()) {
    throw UsageError("the list is empty");
  }
  return words;
}

std::int64_t parse_integer(std::string_view typed, std::int64_t least, std::int64_t most) {
  typed = trim(typed);
  std::int64_t value = 0;
  const auto [rest, error] = std::from_chars(typed.data(), typed.data() + typed.size(), value);
  if (error != std::errc() || rest != typed.data() + typed.size() || value < least ||
      value > most) {
    throw UsageError(text("'", typed, "' is not a whole number from ", least, " to ", most));
  }
  return value;
}

std::int64_t parse_bytes(std::string_view typed) {
  const Quantity size(typed);
  const double bytes = size.convert(CLI::AsSizeValue(/*kb_is_1000=*/size.unit.ends_with('b')));
  const bool has_prefix = bytes != size.number;
  if (bytes >= 1 && bytes <= 0x1p60 && (has_prefix || bytes == std::floor(bytes))) {
    return std::llround(bytes);
  }
  throw UsageError(text("'", typed, "' is not a size such as 4096, 64MiB or 1.5GiB"));
}

double parse_rate(std::string_view typed) {
  Quantity rate(typed);
  rate.replace_ending({"/s", "ps"}, "");
  // Only the case tells Gb from GB. Links are sold in bits, so 400G means bits.
  const bool is_in_bytes =
      rate.replace_ending({"byte", "bytes"}, "b") ||
      (!rate.replace_ending({"bit", "bits"}, "b") && typed.find('B') != std::string_view::npos);
  const double count = rate.convert(CLI::AsSizeValue(/*kb_is_1000=*/true));
  if (!rate.unit.empty() && count >= 1 && std::isfinite(count)) {
    return is_in_bytes ? count : count / 8;
  }
  throw UsageError(text("'", typed, "' is not a rate such as 400gbit or 50GB/s"));
}

Seconds parse_seconds(std::string_view typed) {
  const std::map<std::string, double> units = {{"us", 1e-6}, {"ms", 1e-3}, {"s", 1},   {"sec", 1},
                                               {"m", 60},    {"min", 60},  {"h", 3600}};
  const double seconds = Quantity(typed).convert(CLI::AsNumberWithUnit(units));
  if (seconds > 0 && seconds <= 1e6) {
    return Seconds(seconds);
  }
  throw UsageError(
      text("'", typed, "' is not a time such as 30 or 10min, above 0 and up to a million seconds"));
}

TrainerSizes parse_trainer(std::string_view typed) {
  return parse_sizes<TrainerSizes>(typed, kTrainerKeys);
}

RolloutSizes parse_rollout(std::string_view typed) {
  return parse_sizes<RolloutSizes>(typed, kRolloutKeys);
}

std::string format_sizes(const TrainerSizes& sizes) {
  return format_keys<TrainerSizes>(sizes, kTrainerKeys);
}

std::string format_sizes(const RolloutSizes& sizes) {
  return format_keys<RolloutSizes>(sizes, kRolloutKeys);
}

std::string format_bytes(std::int64_t bytes) {
  return format_scaled(static_cast<double>(bytes), 1024, {"B", "KiB", "MiB", "GiB", "TiB"});
}

std::string format_rate(double bytes_per_second) {
  return format_scaled(bytes_per_second * 8, 1000,
                       {"bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"});
}

std::string format_seconds(double seconds) {
  return format_scaled(seconds * 1e6, 1000, {"us", "ms", "s"});
}

std::string format_numbers(std::string_view noun, const std::vector<int>& numbers) {
  constexpr int kMostRanges = 3;
  std::string list = text(noun, numbers.size() == 1 ? " " : "s ");
  auto first = numbers.begin();
  for (int range = 0; range < kMostRanges && first != numbers.end(); ++range) {
    auto last = first;
    while (last + 1 != numbers.end() && last[1] == *last + 1) {
      ++last;
    }
    list += text(range == 0 ? "" : ", ", *first, first == last ? "" : text('-', *last));
    first = last + 1;
  }
  return first == numbers.end() ? list : text(list, " and ", numbers.end() - first, " more");
}

}  // namespace weightcast::cli
