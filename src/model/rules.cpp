#include "model/rules.hpp"

#include <algorithm>
#include <string>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model {
namespace {

std::string spell(const Parallelism& size) {
  return text(size.side, " ", size.name, "=", size.value);
}

bool keeps(const Rule& rule, std::int64_t value) {
  const std::int64_t size = rule.size.value;
  switch (rule.kind) {
    case Rule::Kind::divides:
      return size % value == 0;
    case Rule::Kind::divides_or_is_multiple:
      return size % value == 0 || value % size == 0;
    case Rule::Kind::at_most:
      return value <= size;
    case Rule::Kind::whole_blocks:
      break;
  }
  const std::int64_t shares = std::min(value, rule.most_shares);
  return shares == 1 || size % (shares * rule.block) == 0;
}

/// How `value` breaks the rule.
std::string breach(const Rule& rule, std::int64_t value) {
  switch (rule.kind) {
    case Rule::Kind::divides:
      return "does not divide";
    case Rule::Kind::divides_or_is_multiple:
      return "is neither a divisor nor a multiple of";
    case Rule::Kind::at_most:
      return "is above";
    case Rule::Kind::whole_blocks:
      break;
  }
  return text("cuts FP8 blocks of ", rule.block, ": it gives each rank ",
              rule.size.value / std::min(value, rule.most_shares), " of");
}

std::string values_that_work(const std::vector<Rule>& rules) {
  constexpr std::size_t kShown = 16;
  std::vector<std::string> values;
  for (int value = 1; value <= kMaxRanks; ++value) {
    if (std::ranges::all_of(rules, [=](const Rule& rule) { return keeps(rule, value); })) {
      values.push_back(std::to_string(value));
    }
  }
  return abridged(values, kShown);
}

}  // namespace

void check_product(std::initializer_list<Parallelism> sizes) {
  std::int64_t product = 1;
  std::string factors;
  for (const Parallelism& size : sizes) {
    if (size.value < 1) {
      throw ModelError(text(spell(size), " is not a size; use 1 or more"));
    }
    product *= size.value;
    factors += text(factors.empty() ? "" : " * ", size.name, "=", size.value);
    if (product > kMaxRanks) {
      throw ModelError(
          text(size.side, " ", factors, " is over the limit of ", kMaxRanks, "; use less"));
    }
  }
}

void check_has_experts(const Catalog& catalog, const Parallelism& size) {
  if (size.value > 1 && catalog.experts.value == 0) {
    throw ModelError(text(spell(size), " shards experts, but the ", catalog.family, " model in ",
                          catalog.config, " has none; use ", size.name, "=1"));
  }
}

void check_rules(const Catalog& catalog, const Parallelism& size, const std::vector<Rule>& rules) {
  for (const Rule& rule : rules) {
    if (!keeps(rule, size.value)) {
      throw ModelError(text(spell(size), " ", breach(rule, size.value), " ", rule.size, " in ",
                            catalog.config, "; ", size.name, " can be ", values_that_work(rules),
                            rule.remedy));
    }
  }
}

void check_rank(std::string_view side, int rank, int ranks) {
  if (rank < 0 || rank >= ranks) {
    throw UsageError(text(side, " has no rank ", rank, "; its ranks are 0 to ", ranks - 1));
  }
}

void add_split_rules(const Fusion& fusion, std::vector<Rule>& rules) {
  for (const FusedRow& member : fusion.members) {
    const Row& row = member.row;
    if (row.split == Split::rows || row.split == Split::columns) {
      rules.push_back({row.units});
    } else if (row.split == Split::kv_heads) {
      rules.push_back({row.units, Rule::Kind::divides_or_is_multiple});
    }
  }
}

}  // namespace weightcast::model
