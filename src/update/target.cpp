#include "update/target.hpp"

#include <utility>

#include "base/text.hpp"
#include "layout/views.hpp"
#include "plan/audit.hpp"
#include "plan/boxes.hpp"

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
    : frozen_(rollout.frozen), rank_(rank), gpu_(gpu) {
  held_.reserve(rollout.parameters.size());  // entries point into it
  for (const Parameter& parameter : rollout.parameters) {
    check_parameter(parameter);
    const auto index = static_cast<plan::Index>(held_.size());
    Held& held = held_.emplace_back(
        Held{.parameter = parameter,
             .first_entry = static_cast<plan::Index>(entries_.size()),
             .lossy = !parameter.layout->invertible() && !parameter.layout->in_place()});
    for (plan::Index canonical = 0; canonical < parameter.canonical.size(); ++canonical) {
      const LocalTensor& tensor = held.parameter.canonical[canonical];
      for (const Part& part : tensor.parts) {
        entries_.push_back({index, canonical, &part});
        ++held.entries;
        held.frozen_entries += frozen_.contains(part.tensor.name) ? 1 : 0;
        held.lossy |= tensor.spec.dtype != part.tensor.dtype;
      }
    }
    held.valid = held.wholly_frozen() || rollout.initial_version.has_value();
  }
}

plan::Manifest Target::manifest() const {
  plan::Manifest manifest;
  for (const Held& held : held_) {
    describe(held.parameter, frozen_, manifest);
  }
  return manifest;
}

void Target::check(const std::vector<plan::Write>& writes) const {
  std::vector<std::string> left_invalid;
  for (std::size_t index = 0; index < held_.size(); ++index) {
    const Parameter& parameter = held_[index].parameter;
    if (held_[index].half_made && held_[index].frozen_entries > 0) {
      throw PlanError(text("the layout of ", parameter.name, " on rank ", rank_,
                           " failed part-way, ",
                           "and no update can mend its frozen parts; load that engine again"));
    }
    if (!held_[index].valid && writes[index] < plan::Write::all_but_frozen) {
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
    throw PlanError(text("rank ", rank_, " has parameters that were never loaded, were dropped or ",
                         "are half written, and this would leave them so: ", abridged(left_invalid),
                         ". Send a full update."));
  }
}

void Target::invalidate(const std::vector<plan::Write>& writes) {
  for (std::size_t index = 0; index < held_.size(); ++index) {
    held_[index].valid &= writes[index] == plan::Write::none;
  }
}

bool Target::drop() {
  bool any = false;
  for (Held& held : held_) {
    if (held.frozen_entries == 0) {
      held.valid = false;
      any = true;
    }
  }
  return any;
}

void Target::commit() {
  for (Held& held : held_) {
    held.valid = true;
  }
}

void Target::restore(plan::Index parameter, plan::Write write) {
  Held& held = held_[parameter];
  held.opening.emplace(held.parameter,
                       write == plan::Write::whole ? Overwrite::whole : Overwrite::part, rank_,
                       gpu_);
  for (Entry& entry : std::span(entries_).subspan(held.first_entry, held.entries)) {
    entry.arriving = false;
  }
}

void Target::unpack(const plan::Visit& visit, device::Slot& slot, const device::Await& await,
                    DigestSums& sums) {
  std::vector<BoundCopy> copies;
  copies.reserve(visit.unpacks.size());
  for (const plan::Copy& copy : visit.unpacks) {
    const Entry& entry = entries_[copy.entry];
    copies.push_back(
        held_[entry.parameter].opening.value().binding(entry.canonical).bind(*entry.part, copy));
  }
  const auto digest_arrivals = [&](device::Memory memory) {
    for (std::size_t i = 0; i < copies.size(); ++i) {
      Entry& entry = entries_[visit.unpacks[i].entry];
      if (held_[entry.parameter].lossy && copies[i].memory == memory) {
        std::uint64_t& sum =
            std::exchange(entry.arriving, true) ? *entry.arrived : entry.arrived.emplace(0);
        sums.add(in_bucket(copies[i], slot), key_of(visit.unpacks[i]), sum);
      }
    }
    sums.launch();
  };
  // A GPU must read the bucket before the slot counts as idle, and the host can only once it is
  // unpacked.
  digest_arrivals(device::Memory::gpu);
  slot.unpack(table_of(copies), await);
  digest_arrivals(device::Memory::host);
}

void Target::post_process(plan::Index parameter, DigestSums& sums) {
  Held& held = held_[parameter];
  held.half_made = true;
  held.opening.value().post_process();
  held.half_made = false;
  held.opening.reset();
  if (held.lossy) {
    sums.add_tensors(held.parameter.name, held.parameter.runtime, gpu_,
                     held.runtime_digest.emplace(0));
  }
}

void Target::abandon() {
  for (Held& held : held_) {
    held.opening.reset();
  }
}

}  // namespace weightcast::update
