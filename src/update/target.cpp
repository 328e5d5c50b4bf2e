#include "update/target.hpp"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "layout/views.hpp"
#include "plan/boxes.hpp"
#include "update/user_code.hpp"

namespace weightcast::update {
namespace {

void check_parameter(const Parameter& parameter) {
  if (!parameter.layout) {
    throw UsageError(text(parameter.name, " has no layout; use plain_layout()"));
  }
  for (const LocalTensor& tensor : parameter.canonical) {
    plan::check_tiling(tensor);
    for (const Part& part : tensor.parts) {
      check_cast(part.tensor, tensor.spec.dtype);
    }
  }
  const std::vector<TensorSpec> specs = parameter.layout->runtime_specs(parameter.canonical);
  if (specs.size() != parameter.runtime.size()) {
    throw UsageError(text(parameter.name, " has ", parameter.runtime.size(),
                          " runtime tensors, but its layout's runtime_specs() lists ",
                          specs.size()));
  }
  for (std::size_t i = 0; i < specs.size(); ++i) {
    check_spec(specs[i], parameter.runtime[i]);
  }
}

void check_writable(const std::string& name, const at::Tensor& tensor) {
  if (tensor.numel() > 0 && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    throw UsageError(text(name, " is an expanded view, whose elements share memory"));
  }
}

std::vector<const void*> addresses_of(const Tensors& tensors) {
  std::vector<const void*> addresses;
  for (const at::Tensor& tensor : tensors) {
    addresses.push_back(tensor.const_data_ptr());
  }
  return addresses;
}

}  // namespace

void describe(const Parameter& parameter, const NameSet& frozen, plan::Manifest& manifest) {
  const auto index = static_cast<plan::Index>(manifest.parameters.size());
  std::int64_t bytes = 0;
  for (const LocalTensor& tensor : parameter.canonical) {
    bytes += tensor.spec.bytes();
    for (const Part& part : tensor.parts) {
      manifest.entries.push_back({part.tensor, part.box, index, frozen.contains(part.tensor.name)});
    }
  }
  const Layout& layout = *parameter.layout;
  manifest.parameters.push_back(
      {parameter.name, layout.in_place() ? 0 : bytes, layout.invertible()});
}

Target::Target(const Rollout& rollout, int rank, std::optional<int> gpu)
    : parameters_(rollout.parameters),
      frozen_(rollout.frozen),
      rank_(rank),
      gpu_(gpu),
      openings_(parameters_.size()) {
  for (plan::Index index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    check_parameter(parameter);
    const std::size_t first = entries_.size();
    for (plan::Index canonical = 0; canonical < parameter.canonical.size(); ++canonical) {
      for (const Part& part : parameter.canonical[canonical].parts) {
        entries_.push_back({index, canonical, &part});
      }
    }
    const auto own = std::span(entries_).subspan(first);
    const bool is_frozen = !own.empty() && std::ranges::all_of(own, [&](const Entry& entry) {
      return frozen_.contains(entry.part->tensor.name);
    });
    valid_.push_back(is_frozen || rollout.initial_version.has_value());
  }
}

plan::Manifest Target::manifest() const {
  plan::Manifest manifest;
  for (const Parameter& parameter : parameters_) {
    describe(parameter, frozen_, manifest);
  }
  return manifest;
}

void Target::check(const std::vector<plan::Write>& writes) const {
  std::vector<std::string> left_invalid;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    if (!valid_[index] && writes[index] < plan::Write::all_but_frozen) {
      left_invalid.push_back(parameter.name);
    }
    if (writes[index] != plan::Write::none) {
      for (const at::Tensor& tensor : parameter.runtime) {
        check_reachable(parameter.name, tensor, gpu_);
        check_writable(parameter.name, tensor);
      }
    }
  }
  if (!left_invalid.empty()) {
    throw PlanError(text("rank ", rank_, " has parameters that were never loaded or are half ",
                         "written, and this update would leave them so: ", abridged(left_invalid),
                         ". Send a full update."));
  }
}

void Target::invalidate(const std::vector<plan::Write>& writes) {
  for (std::size_t index = 0; index < valid_.size(); ++index) {
    valid_[index] = valid_[index] && writes[index] == plan::Write::none;
  }
}

void Target::commit() { valid_.assign(valid_.size(), true); }

void Target::restore(plan::Index index, plan::Write write) {
  const Parameter& parameter = parameters_[index];
  Opening& opening = openings_[index];
  const auto open = [&] {
    // Unlike merely turning autograd off, this may also write an engine's inference tensors.
    const c10::InferenceMode inference;
    opening.runtime_addresses = addresses_of(parameter.runtime);
    opening.canonical = parameter.layout->restore(
        parameter, write == plan::Write::whole ? Overwrite::whole : Overwrite::part);
    if (opening.canonical.size() != parameter.canonical.size()) {
      throw UsageError(text("the layout gave ", opening.canonical.size(), " tensors for ",
                            parameter.canonical.size(), " canonical ones"));
    }
    for (std::size_t i = 0; i < opening.canonical.size(); ++i) {
      const LocalTensor& described = parameter.canonical[i];
      opening.bindings.emplace_back(described.spec, opening.canonical[i], gpu_);
      check_writable(described.spec.name, opening.canonical[i]);
      for (const Box& padding : described.padding) {
        view_of(opening.canonical[i], padding).zero_();
      }
    }
  };
  run_user_code(rank_, open, "restoring ", parameter.name);
}

void Target::post_process(plan::Index index) {
  const Parameter& parameter = parameters_[index];
  const Opening opening = std::exchange(openings_[index], {});
  const auto close = [&] {
    const c10::InferenceMode inference;
    parameter.layout->post_process(parameter, opening.canonical);
    if (addresses_of(parameter.runtime) != opening.runtime_addresses) {
      throw UsageError("the layout moved a runtime tensor; copy into the storage that it has");
    }
  };
  run_user_code(rank_, close, "post-processing ", parameter.name);
}

device::CopyTable Target::copies(const plan::Visit& visit) const {
  device::CopyTable table;
  for (const plan::Copy& copy : visit.unpacks) {
    const auto& [parameter, canonical, part] = entries_[copy.entry];
    openings_[parameter].bindings[canonical].add_copy(part->at, part->tensor.dtype, copy, table);
  }
  return table;
}

void Target::abandon() { openings_.assign(openings_.size(), {}); }

}  // namespace weightcast::update
