#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.hpp"
#include "model/rules.hpp"
#include "model/sides.hpp"
#include "model/stages.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model::megatron {
namespace {

constexpr std::int64_t kVocabularyMultiple = 128;  // on each rank

/// A stage's ranks form two grids: tp by dp for dense tensors, and etp by ep by copies for experts.
struct Position {
  Position(const Catalog& catalog, const TrainerSizes& sizes, int rank)
      : stage(rank / (sizes.tp * sizes.dp)),
        tp{rank % sizes.tp, sizes.tp},
        etp{rank % sizes.etp, sizes.etp},
        experts(Share{rank / sizes.etp % sizes.ep, sizes.ep}.of(catalog.experts.value)) {}

  int stage;
  Share tp;
  Share etp;
  Range experts;
};

/// What one group holds of a row, in Megatron's order.
std::vector<Range> slices_of(const Row& row, Share group) {
  const Range slice = group.of(length(row));
  if (!row.gated) {
    return {slice};
  }
  const std::int64_t half = length(row) / row.units.value / 2;
  std::vector<Range> halves;
  for (const std::int64_t first : {slice.begin, slice.begin + half}) {
    for (std::int64_t begin = first; begin < slice.end; begin += 2 * half) {
      halves.push_back({begin, begin + half});
    }
  }
  return halves;
}

/// The whole fused tensor is a series of groups, each with an equal slice of every member, and a
/// rank holds one contiguous share of it. QKV has a group for each key head, so a share may cut
/// through groups and heads. Anything else has a group for each rank.
LocalTensor cut(const Catalog& catalog, Section section, const Fusion& fusion, std::string name,
                Share share, std::int64_t expert) {
  const Row& front = fusion.front();
  if (front.split == Split::none) {
    share = {};
  }
  const std::int64_t total = fusion.length();
  std::int64_t groups = fusion.kv_heads() > 0 ? fusion.kv_heads() : share.count;
  Range held = share.of(total);
  if (front.split == Split::vocabulary) {
    groups = 1;
    held = share.of(round_up(total, kVocabularyMultiple * share.count));
  }

  const DType stored = catalog.tensor(section, fusion.members.front(), expert).dtype;
  LocalTensorBuilder local(std::move(name), front.float32 ? DType::float32 : stored, fusion,
                           held.size());
  const std::int64_t group_length = total / groups;
  for (std::int64_t group = held.begin / group_length;
       group < groups && group * group_length < held.end; ++group) {
    std::int64_t position = group * group_length;
    for (const FusedRow& member : fusion.members) {
      for (const Range slice : slices_of(member.row, {group, groups})) {
        const std::int64_t shift = slice.begin - position;
        local.append(
            catalog.tensor(section, member, expert), member,
            {std::max(slice.begin, held.begin + shift), std::min(slice.end, held.end + shift)});
        position += slice.size();
      }
    }
  }
  return std::move(local).finish();
}

/// Appends what a rank holds of one section.
void hold(const Catalog& catalog, Section section, const std::string& prefix,
          const Position& position, std::vector<LocalTensor>& held) {
  for (const Fusion& fusion : catalog.pattern(section).megatron) {
    const std::string name = prefix + fusion.name;
    if (fusion.of_experts()) {
      for (std::int64_t local = 0; local < position.experts.size(); ++local) {
        held.push_back(cut(catalog, section, fusion, numbered(name, local), position.etp,
                           position.experts.begin + local));
        // The experts' roles describe stacks, and these are single matrices.
        if (held.back().role != Role::other) {
          held.back().role = Role::projection;
        }
      }
    } else if (fusion.front().tied_to.empty() || position.stage > 0) {
      held.push_back(cut(catalog, section, fusion, name, position.tp, 0));
    }
  }
}

}  // namespace

void check(const Catalog& catalog, const TrainerSizes& sizes) {
  const Parallelism tp{kSide, "tp", sizes.tp};
  const Parallelism ep{kSide, "ep", sizes.ep};
  const Parallelism etp{kSide, "etp", sizes.etp};
  check_product({tp, {kSide, "dp", sizes.dp}, {kSide, "pp", sizes.pp}});
  check_product({{kSide, "vpp", sizes.vpp}});
  check_product({etp, ep});
  check_has_experts(catalog, ep);
  check_has_experts(catalog, etp);

  std::vector<Rule> tp_rules;
  std::vector<Rule> etp_rules;
  for (const Pattern& pattern : catalog.patterns) {
    for (const Fusion& fusion : pattern.megatron) {
      add_split_rules(fusion, fusion.of_experts() ? etp_rules : tp_rules);
      if (fusion.kv_heads() > 0) {
        tp_rules.push_back(
            {{fusion.length(), text("(", fusion.front().gated ? "2 * " : "",
                                    "num_attention_heads + 2 * num_key_value_heads) * head_dim")}});
      }
    }
  }
  check_rules(catalog, tp, tp_rules);
  check_rules(catalog, etp, etp_rules);
  check_rules(catalog, ep, {{catalog.experts}});
  std::ignore = Stages(catalog, sizes);
  if ((sizes.tp * sizes.dp) % (sizes.etp * sizes.ep) != 0) {
    throw ModelError(text("trainer etp=", sizes.etp, " * ep=", sizes.ep,
                          " does not divide tp=", sizes.tp, " * dp=", sizes.dp,
                          ", the ranks of one stage; make tp * dp a "
                          "multiple of ",
                          sizes.etp * sizes.ep));
  }
}

std::vector<LocalTensor> shard(const Catalog& catalog, const TrainerSizes& sizes, int rank) {
  check_rank("the trainer", rank, sizes.ranks());
  const Position position(catalog, sizes, rank);
  const Stages stages(catalog, sizes);
  const int stage = position.stage;

  std::vector<LocalTensor> held;
  const auto add = [&](Section section, const std::string& prefix) {
    hold(catalog, section, prefix, position, held);
  };
  for (int chunk = 0; chunk < sizes.vpp; ++chunk) {
    const std::string prefix = sizes.vpp > 1 ? layer_prefix("model", chunk) : "";
    if (stage == 0 && chunk == 0) {
      add(catalog.first_stage, prefix);
    }
    const Range layers = stages.layers(stage, chunk);
    for (std::int64_t layer = layers.begin; layer < layers.end; ++layer) {
      add(catalog.layers[static_cast<std::size_t>(layer)],
          prefix + layer_prefix(catalog.megatron_layer_stem, layer - layers.begin));
    }
    if (stage == sizes.pp - 1 && chunk == sizes.vpp - 1) {
      add(catalog.last_stage, prefix);
    }
  }
  return held;
}

}  // namespace weightcast::model::megatron
