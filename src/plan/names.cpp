#include "plan/names.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <map>
#include <set>
#include <span>
#include <unordered_set>

#include "base/name_set.hpp"
#include "base/text.hpp"

namespace weightcast::plan {
namespace {

using Cause = std::optional<std::string>;
using Components = std::vector<std::string_view>;
using Patterns = std::initializer_list<std::string_view>;

bool is_number(std::string_view component) {
  return !component.empty() &&
         std::ranges::all_of(component, [](char it) { return it >= '0' && it <= '9'; });
}

std::string dotted(std::span<const std::string_view> components) {
  std::string name;
  for (const std::string_view component : components) {
    name.append(name.empty() ? "" : ".").append(component);
  }
  return name;
}

struct DottedName {
  explicit DottedName(std::string_view name) : whole(name) {
    for (std::size_t start = 0; start <= name.size();) {
      const std::size_t end = std::min(name.find('.', start), name.size());
      components.push_back(name.substr(start, end - start));
      if (is_number(components.back())) {
        numbers.append(components.back()).push_back('.');
      }
      start = end + 1;
    }
  }

  [[nodiscard]] bool has(Patterns patterns) const {
    return std::ranges::any_of(components, [&](std::string_view component) {
      return std::ranges::any_of(patterns, [&](auto it) { return matches(it, component); });
    });
  }

  std::string_view whole;
  Components components;
  std::string numbers;  ///< the numeric components: its layer, its expert and so on
};

/// One side's names.
struct NameList {
  NameList(std::string_view whose, const std::vector<std::string>& names) : owner(whose) {
    for (const std::string& name : names) {
      if (known.insert(name).second) {
        all.emplace_back(name);
      }
    }
  }

  void compare_with(const NameList& other) {
    for (const DottedName& name : all) {
      if (!other.known.contains(name.whole)) {
        alone.push_back(&name);
      }
    }
  }

  /// The first name that only this side has and that has a component matching `patterns`.
  [[nodiscard]] const DottedName* find_alone(Patterns patterns) const {
    const auto found = std::ranges::find_if(alone, [&](auto* it) { return it->has(patterns); });
    return found == alone.end() ? nullptr : *found;
  }

  [[nodiscard]] bool has(Patterns patterns) const {
    return std::ranges::any_of(all, [&](const DottedName& it) { return it.has(patterns); });
  }

  std::string_view owner;
  std::unordered_set<std::string_view> known;
  std::vector<DottedName> all;
  std::vector<const DottedName*> alone;  ///< those that the other side lacks
};

/// A name of `one` with a component matching `patterns`, provided that `other` has no such name.
const DottedName* find_peculiar(const NameList& one, const NameList& other, Patterns patterns) {
  const DottedName* name = one.find_alone(patterns);
  return name != nullptr && !other.has(patterns) ? name : nullptr;
}

// Each of the following looks for a cause in what `one` has and `other` lacks.

Cause find_adapter(const NameList& one, const NameList& other) {
  const DottedName* lora = find_peculiar(one, other, {"lora_*", "lora"});
  const DottedName* name =
      lora != nullptr
          ? lora
          : find_peculiar(one, other,
                          {"adapter", "ia3_l", "vera_lambda_*", "oft_*", "boft_*", "lokr_*",
                           "hada_*", "modules_to_save", "trainable_tokens_*"});
  if (name == nullptr) {
    return std::nullopt;
  }
  return text(one.owner, lora != nullptr ? " has a LoRA adapter (" : " has an adapter (",
              name->whole, ") and ", other.owner,
              " has none; merge the adapter into the weights first, and give them the "
              "checkpoint's names");
}

Cause find_derived_weights(const NameList& one, const NameList& other) {
  if (const auto* name = find_peculiar(one, other, {"_flat_param*", "flat_param*"})) {
    return text(one.owner, " has flattened parameters (", name->whole,
                "); use the original parameters, with their own names and shapes");
  }
  if (const auto* name =
          find_peculiar(one, other, {"parametrizations", "weight_orig", "weight_g", "weight_v"})) {
    return text(one.owner, " computes a weight from other tensors (", name->whole, ") and ",
                other.owner, " does not; use the computed weight, under the checkpoint's name");
  }
  return std::nullopt;
}

Cause find_quantisation(const NameList& one, const NameList& other) {
  if (const auto* name =
          find_peculiar(one, other,
                        {"weight_scale*", "*_weight_scale*", "*_proj_scale*", "*_proj_blocks",
                         "weight_packed", "qweight", "qzeros", "absmax", "quant_state", "SCB"})) {
    return text(one.owner, " has quantised weights (", name->whole, ") and ", other.owner,
                " has not; give both sides one format, with the codes and their scales together");
  }
  return std::nullopt;
}

Cause find_fusion(const NameList& one, const NameList& other) {
  const auto describe = [&](const DottedName* fused, const DottedName* part) -> Cause {
    if (fused == nullptr || part == nullptr) {
      return std::nullopt;
    }
    return text(one.owner, " fuses tensors (", fused->whole, ") that ", other.owner,
                " keeps apart (", part->whole,
                "); describe each part under its name in the checkpoint");
  };
  const auto find_expert = [](const NameList& list, bool numbered) -> const DottedName* {
    for (const DottedName* name : list.alone) {
      const auto at = std::ranges::find(name->components, "experts");
      if (name->components.end() - at > 1 && is_number(at[1]) == numbered) {
        return name;
      }
    }
    return nullptr;
  };
  if (Cause cause = describe(find_expert(one, false), find_expert(other, true))) {
    return cause;
  }
  if (Cause cause = describe(
          one.find_alone({"*qkv*", "query_key_value", "c_attn", "W_pack", "in_proj_weight"}),
          other.find_alone({"q_proj", "q_a_proj", "wq", "query"}))) {
    return cause;
  }
  return describe(one.find_alone({"gate_up_proj", "linear_fc1", "w13*"}),
                  other.find_alone({"gate_proj", "w1"}));
}

/// The usual sign of weights that are tied on one side only, or listed once because they are tied.
Cause find_lone_head(const NameList& one, const NameList& other) {
  const DottedName* head = find_peculiar(one, other, {"lm_head"});
  if (head == nullptr || !other.has({"embed_tokens", "wte", "*embeddings"})) {
    return std::nullopt;
  }
  return text(one.owner, " has ", head->whole, " and ", other.owner,
              " has only the embedding; if both sides tie the two, list the same names on both, "
              "and otherwise give both one `tie_word_embeddings`");
}

Cause find_bias(const NameList& one, const NameList& other) {
  constexpr std::string_view kBias = ".bias";
  for (const DottedName* name : one.alone) {
    if (name->whole.ends_with(kBias) &&
        other.known.contains(
            text(name->whole.substr(0, name->whole.size() - kBias.size()), ".weight"))) {
      return text(one.owner, " has a bias (", name->whole, ") where ", other.owner,
                  " has only the weight; build both from one config, and include every bias");
    }
  }
  return std::nullopt;
}

Cause find_trained_buffer(const NameList& one, const NameList& other) {
  if (const auto* name = find_peculiar(
          one, other, {"e_score_correction_bias", "expert_bias", "running_mean", "running_var"})) {
    return text(other.owner, " lacks a buffer that training changes (", name->whole,
                "); include the buffers as well as the parameters");
  }
  return std::nullopt;
}

// The remaining checks treat the two sides symmetrically.

struct ByValue {
  bool operator()(std::string_view a, std::string_view b) const {
    return std::pair(a.size(), a) < std::pair(b.size(), b);
  }
};
using Numbering = std::set<std::string_view, ByValue>;

/// The numbers that follow each stem, such as `model.layers.*.mlp.experts.`.
std::map<std::string, Numbering> numberings(const NameList& list) {
  std::map<std::string, Numbering> found;
  for (const DottedName& name : list.all) {
    std::string stem;
    for (const std::string_view component : name.components) {
      if (is_number(component)) {
        found[stem].insert(component);
      }
      stem.append(is_number(component) ? "*" : component).push_back('.');
    }
  }
  return found;
}

Cause find_counts(const NameList& offered, const NameList& wanted) {
  const auto describe = [](const Numbering& numbers) {
    return text(numbers.size(), " (", *numbers.begin(), " to ", *numbers.rbegin(), ")");
  };
  const auto theirs = numberings(wanted);
  for (const auto& [stem, numbers] : numberings(offered)) {
    if (const auto other = theirs.find(stem); other != theirs.end() && other->second != numbers) {
      return text("of `", stem, "*`, ", offered.owner, " has ", describe(numbers), " and ",
                  wanted.owner, " has ", describe(other->second),
                  "; build both from one config, include every stage and shard, and number them "
                  "as the whole model does");
    }
  }
  return std::nullopt;
}

struct Counterparts {
  const DottedName* offered;
  const DottedName* wanted;
};

/// Pairs a few unmatched names each with its one nearest name on the other side. `distance` is
/// empty for unrelated names. Gives nothing if so few have a partner that it may be chance.
std::vector<Counterparts> sample_counterparts(const NameList& offered, const NameList& wanted,
                                              const auto& distance) {
  const bool from_offered = offered.alone.size() <= wanted.alone.size();
  const auto& fewer = from_offered ? offered.alone : wanted.alone;
  const auto& more = from_offered ? wanted.alone : offered.alone;
  const std::size_t samples = std::min<std::size_t>(fewer.size(), 23);
  std::vector<Counterparts> pairs;
  for (std::size_t sample = 0; sample < samples; ++sample) {
    const DottedName* name = fewer[sample * fewer.size() / samples];
    const DottedName* nearest = nullptr;
    std::optional<std::size_t> least;
    for (const DottedName* other : more) {
      const std::optional<std::size_t> far = name->numbers == other->numbers
                                                 ? distance(name->components, other->components)
                                                 : std::nullopt;
      if (far && (!least || far <= least)) {
        nearest = far == least ? nullptr : other;
        least = far;
      }
    }
    if (nearest != nullptr) {
      pairs.push_back(from_offered ? Counterparts{name, nearest} : Counterparts{nearest, name});
    }
  }
  return 4 * pairs.size() >= samples ? pairs : std::vector<Counterparts>();
}

/// The runs of components that turn `shorter` into `longer`, such as "the prefix `module.`". It is
/// empty if no insertions do.
std::vector<std::string> insertions(const Components& longer, const Components& shorter) {
  std::vector<std::string> runs;
  std::size_t left = shorter.size();
  std::size_t end = longer.size();
  for (std::size_t at = longer.size(); at > 0 && left > 0; --at) {
    if (longer[at - 1] == shorter[left - 1]) {
      if (at < end) {
        runs.push_back(text("`.", dotted(std::span(longer).subspan(at, end - at)), "`"));
      }
      end = at - 1;
      --left;
    }
  }
  if (end > 0) {
    runs.push_back(text("the prefix `", dotted(std::span(longer).first(end)), ".`"));
  }
  std::ranges::reverse(runs);
  return left == 0 ? runs : std::vector<std::string>();
}

std::optional<std::size_t> inserted_components(const Components& a, const Components& b) {
  const Components& longer = a.size() > b.size() ? a : b;
  const Components& shorter = a.size() > b.size() ? b : a;
  auto next = shorter.begin();
  for (const std::string_view component : longer) {
    next += next != shorter.end() && *next == component ? 1 : 0;
  }
  return next == shorter.end() ? std::optional(longer.size() - shorter.size()) : std::nullopt;
}

Cause find_wrapper(const NameList& offered, const NameList& wanted) {
  const auto pairs = sample_counterparts(offered, wanted, inserted_components);
  if (pairs.empty()) {
    return std::nullopt;
  }
  const bool in_offered = pairs[0].offered->components.size() > pairs[0].wanted->components.size();
  std::vector<std::string> extras;
  for (const Counterparts& pair : pairs) {
    for (std::string& run : insertions((in_offered ? pair.offered : pair.wanted)->components,
                                       (in_offered ? pair.wanted : pair.offered)->components)) {
      if (std::ranges::count(extras, run) == 0) {
        extras.push_back(std::move(run));
      }
    }
  }
  const std::string cause = text(
      (in_offered ? offered : wanted).owner, "'s names have ", abridged(extras, 3), ", which ",
      (in_offered ? wanted : offered).owner, "'s lack; use the checkpoint's names on both sides");
  const Components& ours = pairs[0].offered->components;
  const Components& theirs = pairs[0].wanted->components;
  if (in_offered && extras.size() == 1 &&
      std::equal(theirs.rbegin(), theirs.rend(), ours.rbegin())) {
    return text(cause, ", and if the model is in a wrapper, pass that wrapper's `.",
                dotted(std::span(ours).first(ours.size() - theirs.size())), "`");
  }
  return text(cause, ", with no wrapper around the model and no part taken out of it");
}

/// What is left of each name without the components that both start with and end with.
std::array<std::span<const std::string_view>, 2> differing(const Components& a,
                                                           const Components& b) {
  const auto [a_start, b_start] = std::ranges::mismatch(a, b);
  const auto [a_end, b_end] = std::mismatch(a.rbegin(), std::make_reverse_iterator(a_start),
                                            b.rbegin(), std::make_reverse_iterator(b_start));
  return {std::span(a_start, a_end.base()), std::span(b_start, b_end.base())};
}

Cause find_renaming(const NameList& offered, const NameList& wanted) {
  const auto pairs = sample_counterparts(
      offered, wanted, [](const Components& a, const Components& b) -> std::optional<std::size_t> {
        const auto [ours, theirs] = differing(a, b);
        // Unrelated tensors often share one component, such as `weight`.
        if (a.size() - ours.size() < 2 || ours.empty() || theirs.empty()) {
          return std::nullopt;
        }
        return ours.size() + theirs.size();
      });
  std::map<std::pair<std::string, std::string>, int> votes;
  for (const Counterparts& pair : pairs) {
    const auto [ours, theirs] = differing(pair.offered->components, pair.wanted->components);
    ++votes[{dotted(ours), dotted(theirs)}];
  }
  if (votes.empty()) {
    return std::nullopt;
  }
  const auto& [ours, theirs] =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  return text(offered.owner, "'s names have `", ours, "` where ", wanted.owner, "'s have `", theirs,
              "`; use the checkpoint's names on both sides");
}

Cause find_nothing_shared(const NameList& offered, const NameList& wanted) {
  if (offered.all.empty() || wanted.all.empty() || offered.alone.size() < offered.all.size()) {
    return std::nullopt;
  }
  return text(offered.owner, " and ", wanted.owner,
              " have no name in common; check that they hold the same model, and use the "
              "checkpoint's names on both sides");
}

template <Cause (*find)(const NameList&, const NameList&)>
Cause on_either_side(const NameList& offered, const NameList& wanted) {
  const Cause cause = find(offered, wanted);
  return cause ? cause : find(wanted, offered);
}

}  // namespace

std::optional<std::string> explain_names(const std::vector<std::string>& offered,
                                         const std::vector<std::string>& wanted,
                                         const Owners& owners) {
  NameList offering(owners.offering, offered);
  NameList wanting(owners.wanting, wanted);
  offering.compare_with(wanting);
  wanting.compare_with(offering);
  // Causes that renaming cannot fix come first, so that nobody renames a LoRA model's base weights.
  for (const auto find :
       {on_either_side<find_adapter>, on_either_side<find_derived_weights>,
        on_either_side<find_quantisation>, find_wrapper, on_either_side<find_fusion>, find_counts,
        find_renaming, find_nothing_shared, on_either_side<find_lone_head>,
        on_either_side<find_bias>, on_either_side<find_trained_buffer>}) {
    if (Cause cause = find(offering, wanting)) {
      return cause;
    }
  }
  return std::nullopt;
}

}  // namespace weightcast::plan
