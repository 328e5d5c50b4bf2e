// Intersects the shards that trainers offer with those that engines want, and checks coverage.
#include <algorithm>
#include <map>
#include <set>

#include "base/name_set.hpp"
#include "base/text.hpp"
#include "plan/boxes.hpp"
#include "plan/names.hpp"
#include "plan/stages.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

using Names = std::vector<std::string>;

std::optional<std::string> explain_roster(const Roster& roster) {
  Names offered;
  Names wanted;
  for (const Roster::Tensor& tensor : roster.tensors()) {
    const std::string& name = tensor.spec.name;
    const auto freezes = [&](const Roster::Group& group) { return group.frozen.contains(name); };
    const bool has_place = !tensor.wants.empty() || std::ranges::any_of(roster.groups(), freezes);
    if (has_place) {
      wanted.push_back(name);
    }
    // An adapter is reported even if it is ignored, since fixing the names alone would send only
    // the base weights.
    const bool is_adapter = name.find("lora_") != std::string::npos;
    if (!tensor.offers.empty() && (has_place || !tensor.ignored || is_adapter)) {
      offered.push_back(name);
    }
  }
  return explain_names(offered, wanted);
}

/// Everything that is wrong, so that one message can show a renamed tensor from both sides.
struct Findings {
  Names unmatched;
  Names missing;
  Names unwanted;
  Names gaps;
  Names lacking;
  Names lossy;
  Names parted;

  void throw_if_any(const Roster& roster) const {
    const std::optional<std::string> cause =
        missing.empty() && unwanted.empty() ? std::nullopt : explain_roster(roster);
    std::string message = cause ? *cause + "." : "";
    const auto add = [&](const Names& names, const char* problem, std::string_view remedy) {
      if (!names.empty()) {
        message += text(message.empty() ? "" : "\n", problem, ": ", abridged(names, cause ? 1 : 4),
                        remedy.empty() ? "." : ". ", remedy);
      }
    };
    add(unmatched, "the update names tensors that no rank has", "Use the checkpoint's names.");
    // Do not suggest `frozen` or `ignore` for a tensor that may only be misnamed: it would go
    // stale.
    if (cause || (!missing.empty() && !unwanted.empty())) {
      add(missing, "no trainer rank holds", "");
      add(unwanted, "no engine wants", cause ? "" : "Use the checkpoint's names on both sides.");
    } else {
      add(missing, "no trainer rank holds",
          "Send them. Only a tensor that never trains, and that the engine has loaded from the "
          "checkpoint, may be `frozen` instead.");
      add(unwanted, "no engine wants",
          "Check that the engines serve this model. Only a tensor that they do not compute with "
          "may be named in `ignore`.");
    }
    add(gaps, "no trainer rank holds",
        "Check the shards' offsets, and that every rank gives its own.");
    add(lacking, "an engine has no place for",
        "Check that it serves the same model, its offsets, and that its ranks have one `engine` "
        "number.");
    add(lossy, "the update writes only a part of parameters whose layout cannot be inverted",
        "Send all their tensors together.");
    add(parted, "the update omits tensors that share a global scale with one that it writes",
        "Send them together.");
    if (!message.empty()) {
      throw PlanError(message);
    }
  }
};

/// Maps each distinct set of groups that makes up an engine to one rank of such an engine.
using EngineKinds = std::map<std::set<Index>, int>;

EngineKinds find_engine_kinds(const Roster& roster) {
  std::map<int, std::pair<std::set<Index>, int>> engines;
  for (Index group = 0; group < roster.groups().size(); ++group) {
    for (const int rank : roster.groups()[group].ranks) {
      if (roster.groups()[group].side == Side::rollout) {
        engines.try_emplace(roster.engines()[rank], std::set<Index>(), rank)
            .first->second.first.insert(group);
      }
    }
  }
  EngineKinds kinds;
  for (auto& [number, engine] : engines) {
    kinds.insert(std::move(engine));
  }
  return kinds;
}

/// A rank of some engine that neither wants a cell of the tensor nor freezes it.
std::optional<int> find_lacking_engine(const Roster& roster, const EngineKinds& kinds,
                                       const std::string& tensor, std::span<const ShardRef> wants) {
  for (const auto& kind : kinds) {
    const std::set<Index>& groups = kind.first;
    const auto is_inside = [&](const ShardRef& it) { return groups.contains(it.group); };
    const auto freezes = [&](Index group) {
      return roster.groups()[group].frozen.contains(tensor);
    };
    if (std::ranges::none_of(wants, is_inside) && std::ranges::none_of(groups, freezes)) {
      return kind.second;
    }
  }
  return std::nullopt;
}

Names unmatched_patterns(const Roster& roster, Names patterns) {
  std::erase_if(patterns, [&](const std::string& pattern) {
    return roster.find_tensor(pattern).has_value() ||
           std::ranges::any_of(roster.tensors(), [&](const Roster::Tensor& tensor) {
             return matches(pattern, tensor.spec.name);
           });
  });
  return patterns;
}

/// Adds a tensor's pieces to the plan, and notes the first cell that either side lacks.
void cut_tensor(const Roster& roster, const EngineKinds& kinds, Index index, const Limits& limits,
                Plan& plan, Findings& findings) {
  const Roster::Tensor& tensor = roster.tensors()[index];
  const std::string& name = tensor.spec.name;
  std::vector<ShardRef> refs = tensor.offers;
  refs.insert(refs.end(), tensor.wants.begin(), tensor.wants.end());
  std::vector<const Box*> boxes;
  boxes.reserve(refs.size());
  for (const ShardRef& ref : refs) {
    boxes.push_back(&roster.box(ref.box));
  }

  // Two real shardings intersect in fewer cells than this limit. A few slabs along each of six
  // dimensions would make billions.
  const std::size_t most_cells = 4096 + (4 * boxes.size() * boxes.size());
  std::size_t cells = 0;
  std::string missing;
  std::string lacking;
  overlay(boxes, [&](const Box& cell, std::span<const Index> inside) {
    if (++cells > most_cells) {
      throw PlanError(text("the ", boxes.size(), " shards of ", name, " cut it into more than ",
                           most_cells, " pieces; shard it along fewer dimensions"));
    }
    if (std::ssize(plan.refs) + std::ssize(inside) > limits.shard_pieces) {
      throw UsageError(text("the two sides cut each other's shards into more than the limit of ",
                            limits.shard_pieces, " pieces; use a smaller tp or ep"));
    }
    const auto first = static_cast<Index>(plan.refs.size());
    const auto offers =
        static_cast<Index>(std::ranges::lower_bound(inside, tensor.offers.size()) - inside.begin());
    for (const Index ref : inside) {
      plan.refs.push_back(refs[ref]);
    }
    const Piece piece{.tensor = index,
                      .box = plan.boxes.intern(cell),
                      .first_offer = first,
                      .first_want = first + offers,
                      .end = static_cast<Index>(plan.refs.size())};
    if (offers == 0 && missing.empty()) {
      missing = text(name, tensor.offers.empty() ? "" : text(cell), " (for rank ",
                     roster.first_rank(plan.wants(piece).front().group), ")");
    }
    if (!tensor.ignored && lacking.empty()) {
      if (const auto rank = find_lacking_engine(roster, kinds, name, plan.wants(piece))) {
        lacking = text(name, cell, " (the engine of rank ", *rank, ")");
      }
    }
    if (offers < inside.size()) {
      plan.pieces.push_back(piece);
    }
  });

  if (!missing.empty()) {
    (tensor.offers.empty() ? findings.missing : findings.gaps).push_back(missing);
  } else if (!lacking.empty()) {
    findings.lacking.push_back(lacking);
  }
}

/// Returns the tensors that the update omits although it writes one of their partners.
Names find_parted(const Roster& roster, const std::vector<bool>& is_written) {
  std::set<std::string> names;
  const auto is_sent = [&](const Roster::Feed& feed) { return is_written[feed.tensor]; };
  for (const Roster::Feed& feed : roster.feeds()) {
    if (!is_sent(feed) && std::ranges::any_of(roster.partners(feed), is_sent)) {
      names.insert(roster.tensors()[feed.tensor].spec.name);
    }
  }
  return {names.begin(), names.end()};
}

Write write_of(const Roster::Parameter& parameter, Index written_entries, bool full_update) {
  if (written_entries == 0) {
    // A parameter of padding alone has no entries, but a full update still has to make it.
    return parameter.entries == 0 && full_update ? Write::whole : Write::none;
  }
  if (written_entries == parameter.entries) {
    return Write::whole;
  }
  return written_entries + parameter.frozen_entries == parameter.entries ? Write::all_but_frozen
                                                                         : Write::some;
}

}  // namespace

void find_pieces(const Roster& roster, const Subset& subset, const Limits& limits, Plan& plan) {
  Findings findings;
  const Names patterns = subset.value_or(Names());
  findings.unmatched = unmatched_patterns(roster, patterns);

  const NameSet chosen(patterns);
  const EngineKinds kinds = find_engine_kinds(roster);
  std::vector<Index> written_entries(roster.parameters().size());
  std::vector<bool> is_written(roster.tensors().size());
  for (Index index = 0; index < roster.tensors().size(); ++index) {
    const Roster::Tensor& tensor = roster.tensors()[index];
    if (subset && !chosen.contains(tensor.spec.name)) {
      continue;
    }
    if (tensor.wants.empty() && !tensor.ignored) {
      findings.unwanted.push_back(text(tensor.spec.name, " (from rank ", tensor.described_by, ")"));
      continue;
    }
    cut_tensor(roster, kinds, index, limits, plan, findings);
    is_written[index] = true;
    for (const ShardRef& want : tensor.wants) {
      ++written_entries[want.parameter];
    }
  }

  for (Index index = 0; index < roster.parameters().size(); ++index) {
    const Roster::Parameter& parameter = roster.parameters()[index];
    const Write write = write_of(parameter, written_entries[index], !subset);
    if (write != Write::none && write != Write::whole && !parameter.invertible) {
      findings.lossy.push_back(
          text(parameter.name, " (on rank ", roster.first_rank(parameter.group), ")"));
    }
    plan.writes.push_back(write);
  }
  findings.parted = find_parted(roster, is_written);
  findings.throw_if_any(roster);
  encode_pieces(roster, plan);
}

}  // namespace weightcast::plan
