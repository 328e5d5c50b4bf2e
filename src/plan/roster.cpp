#include "plan/roster.hpp"

#include <algorithm>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "plan/boxes.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

// These limits keep every product of sizes, and every sum of bytes, far from overflow.
constexpr double kMaxElements = 0x1p42;
constexpr std::int64_t kMaxTotalBytes = std::int64_t{1} << 61;

void check_entry(const Manifest::Entry& entry, int rank) {
  const TensorSpec& tensor = entry.tensor;
  if (!fits(entry.box, tensor.shape)) {
    throw PlanError(text("rank ", rank, " holds a shard of shape ", entry.box.extent, " at ",
                         entry.box.offset, " of ", tensor.name, ", whose shape is ", tensor.shape,
                         "; the shard must lie inside the tensor"));
  }
  double elements = 1;
  for (const std::int64_t size : tensor.shape) {
    elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  if (elements > kMaxElements) {
    throw PlanError(text("rank ", rank, " gives ", tensor.name, " the shape ", tensor.shape,
                         ", which is past the limit of 2^42 elements"));
  }
}

bool is_sound(const Manifest::Entry& entry, const Derivation& derivation) {
  const Recipe& recipe = derivation.recipe;
  const Shape& extent = entry.box.extent;
  if (!is_wide_float(recipe.encoding.dtype) || !is_wide_float(entry.tensor.dtype) ||
      entry.unrounded || extent.size() < 2 || extent.size() > 3 || extent.elements() == 0) {
    return false;
  }
  const Box all = Box::whole(recipe.oriented(extent));
  const std::vector<Output> outputs = recipe.encoding.outputs();
  return recipe.encoding.is_whole(all, all) &&
         columns_of(all.extent) % recipe.coding(Output::values).step().columns == 0 &&
         std::ranges::all_of(derivation.crops, [&](const Crop& crop) {
           return std::ranges::count(outputs, crop.output) > 0 &&
                  fits(crop.box, in_blocks(all.extent, recipe.coding(crop.output).step()));
         });
}

/// Whether two entries are the same whole matrices of their stacks, and can have one global scale.
bool can_be_partners(const Manifest::Entry& one, const Manifest::Entry& other) {
  const auto shares = [&](const Manifest::Entry& it) {
    return it.derivation && it.derivation->recipe.encoding.quantisation.needs_largest() &&
           it.derivation->recipe.encoding.dtype == it.tensor.dtype &&
           it.tensor.shape.size() == one.tensor.shape.size() &&
           it.box == matrices_at(one.box, it.tensor.shape);
  };
  return shares(one) && shares(other) && one.parameter == other.parameter;
}

void check_derivation(const Manifest& manifest, Index index, int rank) {
  const Manifest::Entry& entry = manifest.entries[index];
  if (!entry.derivation) {
    return;
  }
  const auto refusal = [&](const auto&... reason) {
    return PlanError(
        text("rank ", rank, " wants ", entry.tensor.name, " quantised, but ", reason...));
  };
  try {
    entry.derivation->recipe.encoding.quantisation.check();
  } catch (const UsageError& error) {
    throw refusal(error.what());
  }
  if (!is_sound(entry, *entry.derivation)) {
    throw refusal("that needs whole blocks of float32, bfloat16 or float16 matrices");
  }
  if (!entry.derivation->is_partner) {
    return;
  }
  if (index == 0 || !can_be_partners(entry, manifest.entries[index - 1])) {
    throw refusal("it cannot share a global scale with the tensor before it");
  }
  if (const Manifest::Entry& partner = manifest.entries[index - 1];
      partner.exempt != entry.exempt) {
    throw refusal("it shares a global scale with ", partner.tensor.name,
                  ", and only one of them is frozen; freeze both or neither");
  }
}

void check_tie(const Manifest::Tie& tie, int rank) {
  for (const auto& [name, shape, box] : tie.ends) {
    check_entry({{name, DType::uint8, shape}, box}, rank);
  }
  if (tie.ends[0].box.extent != tie.ends[1].box.extent) {
    throw PlanError(text("rank ", rank, " ties boxes of different extents in ", tie.ends[0].name,
                         " and ", tie.ends[1].name));
  }
}

void add_want(Roster::Tensor& tensor, const Manifest::Entry& entry, const ShardRef& ref, int rank) {
  tensor.wants.push_back(ref);
  if (!is_wide_float(tensor.spec.dtype)) {
    return;
  }
  if (entry.unrounded) {
    tensor.unrounded.push_back(ref);
  }
  // Float16 has the least range, and bfloat16 a little less than float32.
  const DType least = tensor.narrowest.value_or(tensor.spec.dtype);
  if ((entry.held == DType::float16 && least != DType::float16) ||
      (entry.held == DType::bfloat16 && least == DType::float32)) {
    tensor.narrowest = entry.held;
    tensor.narrowed_by = rank;
  }
}

}  // namespace

void Roster::add(Side side, const Manifest& manifest, std::vector<int> ranks) {
  const int rank = ranks.front();
  const auto group = static_cast<Index>(groups_.size());
  const auto first_parameter = static_cast<Index>(parameters_.size());
  groups_.push_back(
      {side, std::move(ranks), first_parameter, static_cast<Index>(manifest.entries.size())});
  for (const Manifest::Parameter& parameter : manifest.parameters) {
    count_bytes(parameter.open_bytes, parameter.name, rank);
    parameters_.push_back({parameter, group});
  }

  for (const Manifest::Tie& tie : manifest.ties) {
    check_tie(tie, rank);
    ties_.push_back({tie, rank});
  }

  // Ranks mostly list their tensors in the same order, so trying the next one saves a hash look-up.
  std::size_t next = 0;
  const auto find = [&](const TensorSpec& spec) -> Tensor& {
    const bool is_next = next < tensors_.size() && tensors_[next].spec == spec;
    Tensor& tensor = is_next ? tensors_[next] : tensor_for(spec, rank);
    next = &tensor - tensors_.data() + 1;
    return tensor;
  };
  for (Index index = 0; index < manifest.entries.size(); ++index) {
    const Manifest::Entry& entry = manifest.entries[index];
    check_entry(entry, rank);
    count_bytes(entry.tensor.bytes(), entry.tensor.name, rank);
    const ShardRef ref{group, index, first_parameter + entry.parameter, boxes_.intern(entry.box)};
    if (side == Side::trainer) {
      Tensor& tensor = find(entry.tensor);
      tensor.untrained = entry.untrained && (tensor.offers.empty() || tensor.untrained);
      tensor.offers.push_back(ref);
      tensor.ignored &= entry.exempt;
      if (manifest.streamed) {
        groups_.back().stream.push_back(entry.tensor.shape.elements() *
                                        size_of(entry.held.value_or(entry.tensor.dtype)));
      }
      continue;
    }
    if (entry.parameter >= manifest.parameters.size()) {
      throw PlanError(text("rank ", rank, " wants ", entry.tensor.name,
                           " for a parameter that its manifest lacks"));
    }
    check_derivation(manifest, index, rank);
    ++parameters_[ref.parameter].entries;
    if (entry.exempt) {
      ++parameters_[ref.parameter].frozen_entries;
      groups_.back().frozen.insert(entry.tensor.name);
    } else {
      Tensor& tensor = find(entry.tensor);
      add_want(tensor, entry, ref, rank);
      if (entry.derivation) {
        add_feed(static_cast<Index>(&tensor - tensors_.data()), ref, *entry.derivation);
      }
    }
  }
}

void Roster::add_feed(Index tensor, const ShardRef& want, const Derivation& derivation) {
  const auto index = static_cast<Index>(feeds_.size());
  const Index first_partner = derivation.is_partner ? feeds_.back().first_partner : index;
  feeds_.push_back({tensor, want, derivation.recipe, {}, first_partner, index});
  for (const Crop& crop : derivation.crops) {
    feeds_.back().crops.emplace_back(crop.output, boxes_.intern(crop.box));
  }
  for (Feed& partner : std::span(feeds_).subspan(first_partner)) {
    partner.end_partner = index + 1;
  }
  tensors_[tensor].feeds.push_back(index);
}

std::optional<Index> Roster::find_tensor(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Index> Roster::group_of(Side side, int rank) const {
  for (Index index = 0; index < groups_.size(); ++index) {
    if (groups_[index].side == side && std::ranges::count(groups_[index].ranks, rank) > 0) {
      return index;
    }
  }
  return std::nullopt;
}

void Roster::count_bytes(std::int64_t bytes, const std::string& name, int rank) {
  if (bytes < 0 || bytes > kMaxTotalBytes - total_bytes_) {
    throw PlanError(text("rank ", rank, " gives ", name, " a size of ", bytes,
                         " bytes; no size may be negative, and their total may not exceed 2^61"));
  }
  total_bytes_ += bytes;
}

Roster::Tensor& Roster::tensor_for(const TensorSpec& spec, int rank) {
  const auto [found, added] = by_name_.try_emplace(spec.name, static_cast<Index>(tensors_.size()));
  if (added) {
    return tensors_.emplace_back(Tensor{.spec = spec, .described_by = rank});
  }
  Tensor& known = tensors_[found->second];
  if (known.spec.shape != spec.shape) {
    throw PlanError(text(spec.name, " has shape ", known.spec.shape, " on rank ",
                         known.described_by, " but ", spec.shape, " on rank ", rank,
                         "; a shard must give the whole tensor's shape, and its offset in it"));
  }
  if (known.spec.dtype != spec.dtype) {
    throw PlanError(text(spec.name, " is ", known.spec.dtype, " on rank ", known.described_by,
                         " but ", spec.dtype, " on rank ", rank,
                         "; if a cast is meant, declare it with the shard's dtype"));
  }
  return known;
}

}  // namespace weightcast::plan
