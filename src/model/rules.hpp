// Rules that a parallel size must satisfy. Their errors list the values that would work.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "model/catalog.hpp"

namespace weightcast::model {

/// A parallel size as the user gave it, such as the trainer's `tp`.
struct Parallelism {
  std::string_view side;
  std::string_view name;
  int value = 1;
};

struct Rule {
  enum class Kind : std::uint8_t { divides, divides_or_is_multiple, at_most, whole_blocks };

  Size size;
  Kind kind = Kind::divides;
  // For `whole_blocks`: beyond `most_shares`, ranks hold copies.
  std::int64_t block = 1;
  std::int64_t most_shares = 1;
  std::string remedy = {};  ///< advice besides choosing another size
};

/// Each must be positive, and their product at most `kMaxRanks`.
void check_product(std::initializer_list<Parallelism> sizes);
/// Throws ModelError if `size` is above 1 for a model without experts.
void check_has_experts(const Catalog& catalog, const Parallelism& size);
void check_rules(const Catalog& catalog, const Parallelism& size, const std::vector<Rule>& rules);
/// Throws UsageError unless `rank` is from 0 to `ranks - 1`.
void check_rank(std::string_view side, int rank, int ranks);

/// Adds the rules that both sides have for splitting a fused tensor.
void add_split_rules(const Fusion& fusion, std::vector<Rule>& rules);

}  // namespace weightcast::model
