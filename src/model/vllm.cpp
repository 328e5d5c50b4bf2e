#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "model/rules.hpp"
#include "model/sides.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model::vllm {
namespace {

constexpr std::string_view kSide = "rollout";
constexpr std::string_view kTpAndDp = "tp * dp";
constexpr std::int64_t kVocabularyMultiple = 64;  // over all ranks together

/// Layers left over go one each to the second-last stage, the third-last, and so on.
Range layers_of(std::int64_t layers, Share stage) {
  const std::int64_t first_long = stage.count - 1 - (layers % stage.count);
  const auto start = [&](std::int64_t index) {
    return (index * (layers / stage.count)) +
           std::clamp<std::int64_t>(index - first_long, 0, layers % stage.count);
  };
  return {start(stage.index), start(stage.index + 1)};
}

/// Experts left over go one each to the first ranks.
Range experts_of(std::int64_t experts, Share ep) {
  const auto start = [&](std::int64_t index) {
    return (index * (experts / ep.count)) + std::min(index, experts % ep.count);
  };
  return {start(ep.index), start(ep.index + 1)};
}

/// What a rank holds of one row. The vocabulary's range may run on into its padding.
Range slice_of(const Row& row, Share tp) {
  if (row.split == Split::none) {
    return {0, length(row)};
  }
  if (row.split == Split::vocabulary) {
    return tp.of(round_up(length(row), kVocabularyMultiple));
  }
  if (row.split == Split::kv_heads && tp.count > row.units.value) {
    return Share{tp.index / (tp.count / row.units.value), row.units.value}.of(length(row));
  }
  return tp.of(length(row));
}

/// A rank holds its slice of each member in turn, repeated for each of its experts.
LocalTensor cut(const Catalog& catalog, Section section, const Fusion& fusion, std::string name,
                Share tp, Range experts) {
  std::int64_t total = 0;
  for (const FusedRow& member : fusion.members) {
    total += slice_of(member.row, tp).size();
  }
  LocalTensorBuilder local(std::move(name), catalog.tensor(section, fusion.members.front()).dtype,
                           fusion, total, fusion.of_experts() ? experts.size() : 0);
  for (std::int64_t expert = experts.begin; expert < experts.end; ++expert) {
    for (const FusedRow& member : fusion.members) {
      const Range slice = slice_of(member.row, tp);
      local.append(catalog.tensor(section, member, expert), member,
                   {slice.begin, std::min(slice.end, length(member.row))});
    }
  }
  return std::move(local).finish();
}

/// Which ranks of a stage cut a tensor between them.
enum class Cutters : std::uint8_t { none, tp, tp_and_dp };

Cutters cutters_of(const Fusion& fusion, const RolloutSizes& sizes) {
  if (fusion.of_experts()) {
    // The same ranks either share the experts out or cut every one.
    if (sizes.ep > 1) {
      return Cutters::none;
    }
    return sizes.dp > 1 ? Cutters::tp_and_dp : Cutters::tp;
  }
  // vLLM's `use_sequence_parallel_moe`: each rank runs the whole layer on a share of the tokens.
  const bool is_sequence_parallel = sizes.ep > 1 && sizes.dp > 1;
  return fusion.front().shared_expert && is_sequence_parallel ? Cutters::none : Cutters::tp;
}

/// The engine's kernels count blocks from the start of the local tensor, and the stored scales
/// from the start of the checkpoint's, so every part must start on a block in both.
void add_block_rules(const Catalog& catalog, const Scheme& scheme, Section section,
                     const Fusion& fusion, bool is_cut, const std::string& remedy,
                     std::vector<Rule>& rules) {
  for (const FusedRow& member : fusion.members) {
    const Row& row = member.row;
    const TensorSpec& weight = catalog.tensor(section, member);
    const bool by_rows = split_dim(row) == 0;
    // A scale for a whole row serves any of its columns.
    const std::int64_t block = by_rows ? scheme.block_rows : scheme.block_columns.value_or(1);
    if (weight.dtype != kCodes || block == 1) {
      return;
    }
    const Size size{length(row), text(by_rows ? "the rows of " : "the columns of ", weight.name)};
    if (&member != &fusion.members.back() && size.value % block != 0) {
      throw ModelError(text(size, " in ", catalog.config, " are no multiple of ", block,
                            ", so fusing them into ", fusion.name,
                            " cuts FP8 blocks at any tp; use the model's unquantised weights"));
    }
    if (is_cut && row.split != Split::none) {
      rules.push_back({size, Rule::Kind::whole_blocks, block,
                       row.split == Split::kv_heads ? row.units.value : kMaxRanks, remedy});
    }
  }
}

std::string remedy_for_cut_blocks(const Fusion& fusion, const RolloutSizes& sizes) {
  if (!fusion.of_experts()) {
    return "";
  }
  return text("; or make ep equal to ", sizes.dp > 1 ? kTpAndDp : "tp", ", which cuts no expert");
}

/// The rules for the number of `cutters`.
std::vector<Rule> rules_for(Cutters cutters, const Catalog& catalog, const RolloutSizes& sizes) {
  std::vector<Rule> rules;
  std::vector<Rule> vocabulary;  // last, since heads are the likelier fault
  for (const Pattern& pattern : catalog.patterns) {
    for (const Fusion& fusion : pattern.vllm) {
      const Row& front = fusion.front();
      if (cutters_of(fusion, sizes) != cutters) {
        continue;
      }
      if (front.split == Split::vocabulary) {
        vocabulary.push_back(
            {{round_up(length(front), kVocabularyMultiple),
              text(front.units, " padded to a multiple of ", kVocabularyMultiple)}});
      } else {
        add_split_rules(fusion, rules);
      }
    }
  }
  rules.insert(rules.end(), vocabulary.begin(), vocabulary.end());
  if (sizes.ep > 1 && (cutters == Cutters::tp_and_dp || sizes.dp == 1)) {
    rules.push_back({catalog.experts, Rule::Kind::at_most});
  }
  if (catalog.max_rollout_tp && cutters == Cutters::tp) {
    rules.push_back({*catalog.max_rollout_tp, Rule::Kind::at_most});
  }
  if (catalog.scheme) {
    for (const Section section : catalog.sections()) {
      for (const Fusion& fusion : catalog.pattern(section).vllm) {
        add_block_rules(catalog, *catalog.scheme, section, fusion,
                        cutters_of(fusion, sizes) == cutters, remedy_for_cut_blocks(fusion, sizes),
                        rules);
      }
    }
  }
  return rules;
}

}  // namespace

void check(const Catalog& catalog, const RolloutSizes& sizes) {
  const Parallelism tp{kSide, "tp", sizes.tp};
  const Parallelism pp{kSide, "pp", sizes.pp};
  const Parallelism ep{kSide, "ep", sizes.ep};
  check_product({tp, pp, {kSide, "dp", sizes.dp}, {kSide, "replicas", sizes.replicas}});
  check_product({ep});
  check_has_experts(catalog, ep);
  if (sizes.dp > 1 && catalog.experts.value == 0) {
    throw ModelError(
        text("rollout dp=", sizes.dp, " shares experts among its groups, but the ", catalog.family,
             " model in ", catalog.config,
             " has none, so vLLM runs each group as an engine of its own; use replicas=",
             sizes.dp * sizes.replicas, " and no dp"));
  }
  const int stage_ranks = sizes.tp * sizes.dp;
  if (sizes.ep != 1 && sizes.ep != stage_ranks) {
    throw ModelError(text("rollout ep=", sizes.ep, " differs from tp=", sizes.tp,
                          " * dp=", sizes.dp,
                          ", but vLLM spreads experts over the same ranks; make them equal, or use "
                          "ep=1"));
  }
  check_rules(catalog, tp, rules_for(Cutters::tp, catalog, sizes));
  if (sizes.dp > 1) {
    check_rules(catalog, {kSide, kTpAndDp, stage_ranks},
                rules_for(Cutters::tp_and_dp, catalog, sizes));
  }
  check_rules(catalog, pp, {{catalog.layer_count(), Rule::Kind::at_most}});
}

std::vector<LocalTensor> shard(const Catalog& catalog, const RolloutSizes& sizes, int rank) {
  check_rank("an engine", rank, sizes.ranks_per_engine());
  const Share tp{rank % sizes.tp, sizes.tp};
  const Share stage{rank / sizes.tp % sizes.pp, sizes.pp};
  const Share dp{rank / (sizes.tp * sizes.pp), sizes.dp};
  const Share tp_and_dp{(dp.index * tp.count) + tp.index, dp.count * tp.count};
  const Range experts = experts_of(catalog.experts.value, sizes.ep > 1 ? tp_and_dp : Share{});
  const auto share_of = [&](const Fusion& fusion) {
    const Cutters cutters = cutters_of(fusion, sizes);
    if (cutters == Cutters::none) {
      return Share{};
    }
    return cutters == Cutters::tp ? tp : tp_and_dp;
  };

  std::vector<LocalTensor> held;
  const auto add = [&](Section section, const std::string& prefix) {
    for (const Fusion& fusion : catalog.pattern(section).vllm) {
      if (fusion.front().tied_to.empty() || stage.index > 0) {
        held.push_back(cut(catalog, section, fusion, prefix + fusion.name, share_of(fusion),
                           fusion.of_experts() ? experts : Range{0, 1}));
      }
    }
  };
  if (stage.index == 0) {
    add(catalog.first_stage, "");
  }
  const Range layers = layers_of(catalog.layer_count().value, stage);
  for (std::int64_t layer = layers.begin; layer < layers.end; ++layer) {
    add(catalog.layers[static_cast<std::size_t>(layer)], layer_prefix(catalog.layer_stem, layer));
  }
  if (stage.index == stage.count - 1) {
    add(catalog.last_stage, "");
  }
  return held;
}

}  // namespace weightcast::model::vllm
