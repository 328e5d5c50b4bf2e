#include "receiver/target.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "binding/user_code.hpp"
#include "layout/quantiser.hpp"
#include "plan/verify_plan.hpp"
#include "receiver/aliases.hpp"

namespace weightcast::receiver {

bool Target::Held::is_bare() const {
  return parameter.layout == plain_layout() &&
         std::ranges::all_of(parameter.canonical, [](auto& it) { return it.padding.empty(); });
}

Target::Target(const Rollout& rollout, const int& rank, const Options& options,
               device::Device& device)
    : frozen_(rollout.frozen),
      has_narrow_floats_(has_narrow_floats(rollout.parameters)),
      rank_(rank),
      gpu_(options.gpu),
      device_(device) {
  if (options.mode == Mode::staged) {
    staging_.emplace(rollout.stages_on_host, rank, gpu_, device);
  }
  held_.reserve(rollout.parameters.size());  // entries point into it
  for (const Parameter& parameter : rollout.parameters) {
    check_parameter(parameter);
    const auto index = static_cast<plan::Index>(held_.size());
    Held& held = held_.emplace_back(Held{.parameter = parameter,
                                         .feeds = feeds_of(parameter),
                                         .first_entry = static_cast<plan::Index>(entries_.size()),
                                         .lossy = is_lossy(parameter)});
    const auto add_entry = [&](Part& part, plan::Index canonical) {
      entries_.push_back({index, canonical, &part, part.tensor.dtype});
      ++held.entries;
      held.frozen_entries += frozen_.contains(part.tensor.name) ? 1 : 0;
    };
    for_each_ordinary_part(held.parameter, add_entry);
    for (Feed& feed : held.feeds) {
      add_entry(feed.floats, 0);
    }
    held.valid = held.wholly_frozen() || rollout.initial_version.has_value();
  }
  ties_ = present_ties();
  addresses_ = addresses();
  if (rollout.initial_version) {
    bases_.push_back(*rollout.initial_version);
  }
}

void Target::avoid_rounding(const Rounded& rounded) {
  for (Held& held : held_) {
    for (Entry& entry : entries_of(held).first(held.entries - held.feeds.size())) {
      const auto declared = rounded.find(entry.part->tensor.name);
      const bool is_wide = held.parameter.canonical[entry.canonical].spec.dtype == DType::float32;
      const bool widens = has_narrow_floats_ && is_wide && declared != rounded.end();
      entry.unrounded_from = widens ? std::optional(declared->second) : std::nullopt;
      entry.part->tensor.dtype = widens ? DType::float32 : entry.given;
    }
    held.lossy = is_lossy(held.parameter);
  }
}

plan::Manifest Target::manifest() const {
  plan::Manifest manifest;
  for (const Held& held : held_) {
    describe(held.parameter, held.feeds, frozen_, manifest);
  }
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (const std::optional<DType> declared = entries_[index].unrounded_from) {
      manifest.entries[index].tensor.dtype = *declared;
      manifest.entries[index].unrounded = true;
    }
  }
  manifest.ties = ties_;
  return manifest;
}

void Target::check(const std::vector<plan::Write>& writes) const {
  if (addresses() != addresses_ && !std::ranges::is_permutation(present_ties(), ties_)) {
    throw PlanError(text("the parameters of rank ", rank_, " have been tied or untied since its ",
                         "Broadcaster was made; make new Broadcasters"));
  }
  std::vector<std::string> left_invalid;
  for (std::size_t index = 0; index < held_.size(); ++index) {
    const Parameter& parameter = held_[index].parameter;
    if (held_[index].half_made && held_[index].frozen_entries > 0) {
      throw PlanError(text("the layout of ", parameter.name, " on rank ", rank_,
                           " failed part-way, ",
                           "and no update can rewrite its frozen parts; load that engine again"));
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
                         "are half written, and this update omits them: ", abridged(left_invalid),
                         ". Send a full update."));
  }
}

bool Target::is_valid() const { return std::ranges::all_of(held_, &Held::valid); }

void Target::watch(const std::vector<plan::Write>& writes) {
  for (std::size_t index = 0; index < held_.size(); ++index) {
    Held& held = held_[index];
    held.watched |= writes[index] < plan::Write::all_but_frozen && !held.wholly_frozen();
  }
}

bool Target::is_intact(DigestSums& sums, const device::Await& await,
                       const std::function<void()>& progress) const {
  const auto is_known = [](const Held& it) {
    return it.valid && (!it.watched || it.runtime_digest);
  };
  if (!std::ranges::all_of(held_, is_known)) {
    return false;
  }
  std::vector<std::uint64_t> found(held_.size());
  sums.begin();
  for (std::size_t index = 0; index < held_.size(); ++index) {
    if (const Held& held = held_[index]; held.watched) {
      sums.add_tensors(held.parameter.name, held.parameter.runtime, gpu_, found[index]);
      progress();
    }
  }
  sums.settle(await);
  return std::ranges::equal(held_, found, [](const Held& held, std::uint64_t digest) {
    return !held.watched || held.runtime_digest == digest;
  });
}

std::vector<Version> Target::bases(const std::vector<plan::Write>& writes) const {
  for (std::size_t index = 0; index < held_.size(); ++index) {
    const bool trains = held_[index].frozen_entries < held_[index].entries;
    if (trains && writes[index] < plan::Write::all_but_frozen) {
      return bases_;
    }
  }
  return {};
}

void Target::keep_bases(std::vector<plan::Write>& writes) const {
  for (std::size_t index = 0; index < held_.size(); ++index) {
    if (!dense_cause_of(held_[index].parameter)) {
      writes[index] = std::min(writes[index], plan::Write::all_but_frozen);
    }
  }
}

void Target::invalidate(const std::vector<plan::Write>& writes, Version version) {
  if (std::ranges::count(bases_, version) == 0) {
    bases_.push_back(version);
  }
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

void Target::commit(Version version) {
  bases_ = {version};
  for (Held& held : held_) {
    held.valid = true;
    if (held.coming_digest) {
      held.runtime_digest = held.coming_digest;
    }
    for (Entry& entry : entries_of(held)) {
      if (entry.arriving) {
        entry.arrived = entry.arriving;
      }
    }
    forget_uncommitted(held);
  }
}

bool Target::lands_on_host(plan::Index parameter) const {
  const Parameter& held = held_[parameter].parameter;
  return staging_ ? staging_->is_on_host(held)
                  : std::ranges::any_of(held.runtime, &at::Tensor::is_cpu);
}

void Target::stage(const std::vector<plan::Write>& writes, const device::Await& await,
                   const std::function<void()>& progress) {
  if (!staging_) {
    return;
  }
  abandon();
  std::vector<const Parameter*> parameters;
  for (Held& held : held_) {
    forget_uncommitted(held);
    parameters.push_back(&held.parameter);
  }
  if (staging_->prepare(parameters, writes, progress)) {
    await(*device_.record());  // the host may write a shadow copy that the GPU is filling
  }
}

void Target::install(const std::vector<plan::Write>& writes, DigestSums& sums,
                     const device::Await& await, const std::function<void()>& progress) {
  if (!staging_) {
    return;
  }
  sums.begin();
  for (plan::Index index = 0; index < held_.size(); ++index) {
    if (Held& held = held_[index]; writes[index] != plan::Write::none) {
      held.half_made = true;
      staging_->install(index, held.parameter);
      held.half_made = false;
      if (staging_->is_canonical(held.parameter)) {
        record_digest(held, held.parameter.runtime, sums);
      }
      progress();
    }
  }
  sums.settle(await);
}

void Target::free_shadows() {
  if (staging_) {
    abandon();
    staging_->free();
  }
}

void Target::restore(plan::Index parameter, plan::Write write,
                     std::span<const plan::Quantiser> quantisers) {
  Held& held = held_[parameter];
  forget_uncommitted(held);
  const Parameter& written = staging_ ? staging_->shadow(parameter) : held.parameter;
  const RestoredParameter& restored = held.restored.emplace(
      layouts::encoding_of(written) ? held.prequantised.emplace(layouts::prequantised(written))
                                    : written,
      write == plan::Write::whole ? Overwrite::whole : Overwrite::part, rank_, gpu_);
  const auto allocate = [&] {
    held.scratch.emplace(held.feeds, quantisers.subspan(held.first_feed_entry(), held.feeds.size()),
                         restored, gpu_);
  };
  run_user_code(rank_, allocate, "restoring ", written.name);
}

std::vector<BoundCopy> Target::bind(const plan::BucketOp& op) const {
  std::vector<BoundCopy> copies;
  copies.reserve(op.unpacks.size());
  for (const plan::Copy& copy : op.unpacks) {
    const Entry& entry = entries_[copy.entry];
    const Held& held = held_[entry.parameter];
    copies.push_back(copy.entry < held.first_feed_entry()
                         ? held.restored.value().binding(entry.canonical).bind(*entry.part, copy)
                         : held.scratch.value().bind(copy.entry - held.first_feed_entry(), copy));
  }
  return copies;
}

void Target::unpack(const plan::BucketOp& op, device::Slot& slot, const device::Await& await,
                    DigestSums& sums, std::uint64_t* checksum) {
  sums.unpack(slot, bind(op), note_arrival(op, checksum), await);
}

// NOLINTNEXTLINE(readability-non-const-parameter): a share adds to the checksum
std::vector<DigestSums::Share> Target::note_arrival(const plan::BucketOp& op,
                                                    std::uint64_t* checksum) {
  std::vector<DigestSums::Share> shares;
  for (std::size_t i = 0; i < op.unpacks.size(); ++i) {
    const plan::Copy& copy = op.unpacks[i];
    if (Entry& entry = entries_[copy.entry]; held_[entry.parameter].lossy) {
      Arrival& arrival = entry.arriving ? *entry.arriving : entry.arriving.emplace(Arrival{});
      arrival.cut += copy.first == 0 ? key_of(copy) : 0;
      shares.push_back({i, key_of(copy), &arrival.digest});
    }
    if (checksum != nullptr && !repeats_chunk(op, i)) {
      shares.push_back({i, key_of(op, copy), checksum});
    }
  }
  return shares;
}

void Target::post_process(plan::Index parameter, DigestSums& sums) {
  Held& held = held_[parameter];
  const auto quantise = [&] { held.scratch.value().quantise(); };
  run_user_code(rank_, quantise, "post-processing ", held.parameter.name);
  held.half_made = !staging_;
  held.restored.value().post_process();
  held.half_made = false;
  held.close();
  if (!staging_) {
    record_digest(held, held.parameter.runtime, sums);
  } else if (!staging_->is_canonical(held.parameter)) {
    record_digest(held, staging_->shadow(parameter).runtime, sums);
  }
}

void Target::record_digest(Held& held, const Tensors& runtime, DigestSums& sums) const {
  if (held.lossy || held.watched) {
    sums.add_tensors(held.parameter.name, runtime, gpu_, held.coming_digest.emplace(0));
  }
}

void Target::abandon() {
  for (Held& held : held_) {
    held.close();
  }
}

std::span<Target::Entry> Target::entries_of(const Held& held) {
  return std::span(entries_).subspan(held.first_entry, held.entries);
}

std::vector<const void*> Target::addresses() const {
  std::vector<const void*> addresses;
  for (const Held& held : held_) {
    for (const at::Tensor& tensor : held.parameter.runtime) {
      addresses.push_back(tensor.has_storage() ? tensor.storage().data() : nullptr);
    }
  }
  return addresses;
}

std::vector<plan::Manifest::Tie> Target::present_ties() const {
  std::vector<Resident> residents;
  residents.reserve(held_.size());
  for (const Held& held : held_) {
    residents.push_back({&held.parameter, held.wholly_frozen()});
  }
  return find_ties(residents);
}

void Target::forget_uncommitted(Held& held) {
  held.coming_digest.reset();
  for (Entry& entry : entries_of(held)) {
    entry.arriving.reset();
  }
}

}  // namespace weightcast::receiver
