#include "sender/source.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <unordered_set>

#include "base/name_set.hpp"
#include "base/tensor.hpp"
#include "binding/user_code.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"

namespace weightcast::sender {

namespace {

/// Compares without making a Part, since it runs for every shard in every update.
bool is_still(const Shard& shard, const Part& part) {
  return shard.view.defined() && shard.name == part.tensor.name &&
         shard.shape == part.tensor.shape && shard.offset == part.box.offset &&
         std::ranges::equal(shard.view.sizes(), part.box.extent) &&
         (shard.dtype ? *shard.dtype : to_dtype(shard.view.scalar_type())) == part.tensor.dtype;
}

void check_unchanged(const std::vector<Shard>& shards, const std::vector<Part>& parts) {
  if (shards.size() != parts.size()) {
    throw UsageError(text("it gave ", shards.size(), " shards, but its first call gave ",
                          parts.size(), "; for other shards, make new Broadcasters"));
  }
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (!is_still(shards[i], parts[i])) {
      const Part now = part_of(shards[i]);
      throw UsageError(text("it gave ", now.tensor.name, now.box, " as ", now.tensor.dtype,
                            " in place of ", parts[i].tensor.name, parts[i].box, " as ",
                            parts[i].tensor.dtype, "; for other shards, make new Broadcasters"));
    }
  }
}

}  // namespace

Source::Source(Trainer trainer, int rank) : trainer_(std::move(trainer)), rank_(rank) {
  if (int{!trainer_.shards.empty()} + int{!!trainer_.get_shards} + int{streams()} > 1) {
    throw UsageError("give a Trainer only one of shards, get_shards and stream");
  }
  if (std::optional<Stream>& stream = trainer_.stream) {
    if (!stream->manifest) {
      stream->manifest = Reading(*stream, rank_).learn();
    }
    std::unordered_set<std::string_view> names;
    for (const TensorSpec& spec : *stream->manifest) {
      if (!names.insert(spec.name).second) {
        throw UsageError(
            text("the stream has ", spec.name, " twice; give each tensor once, whole"));
      }
      TensorSpec declared = spec;
      run_user_code(rank_, [&] { declared.dtype = dtype_of(*stream, spec); }, "the dtype_of hook");
      check_cast(declared, spec.dtype);
      parts_.push_back({declared, Box::whole(spec.shape), Shape::zeros(spec.shape.size())});
      held_.push_back(spec.dtype);
    }
  }
  for (const Shard& shard : shards()) {
    parts_.push_back(part_of(shard));
    held_.push_back(to_dtype(shard.view.scalar_type()));
    check_cast(parts_.back().tensor, held_.back());
    if (!gpu_ && shard.view.is_cuda()) {
      gpu_ = shard.view.get_device();
    }
    if (!foreign_device_ && is_foreign(shard.view)) {
      foreign_device_ = shard.view.device();
    }
  }
  for (plan::Index entry = 0; entry < parts_.size(); ++entry) {
    by_tensor_.emplace(parts_[entry].tensor.name, entry);
  }
}

plan::Manifest Source::manifest() const {
  const NameSet ignored(trainer_.ignore);
  const NameSet untrained(trainer_.untrained);
  plan::Manifest manifest{.entries = {}, .streamed = streams(), .config = trainer_.config};
  for (std::size_t entry = 0; const Part& part : parts_) {
    const DType held = held_[entry++];
    manifest.entries.push_back(
        {.tensor = part.tensor,
         .box = part.box,
         .exempt = ignored.contains(part.tensor.name),
         .held = held == part.tensor.dtype ? std::nullopt : std::optional(held),
         .untrained = untrained.contains(part.tensor.name)});
  }
  return manifest;
}

void Source::await(Version version) const {
  if (trainer_.source_ready) {
    run_user_code(rank_, [&] { trainer_.source_ready(version); }, "the source_ready hook");
  }
}

void Source::begin() {
  bindings_.resize(parts_.size());
  if (trainer_.gather) {
    run_user_code(rank_, trainer_.gather, "the gather hook");
  }
  if (trainer_.stream) {
    reading_.emplace(*trainer_.stream, rank_);
  } else if (trainer_.get_shards) {
    gotten_ = shards();
    run_user_code(rank_, [&] { check_unchanged(gotten_, parts_); }, "the get_shards hook");
  }
}

void Source::for_each_read(const plan::Copy& copy, const auto& visit) const {
  const auto visit_box = [&](plan::Index entry, const Box& box) {
    visit(entry);
    if (!fits(box, parts_[entry].box.extent)) {
      for (const auto& [holder, share] : shares_of(entry, box)) {
        visit(holder);
      }
    }
  };
  visit_box(copy.entry, copy.box);
  if (copy.quantised) {
    for (const auto& [entry, box] : copy.quantised->partners) {
      visit_box(entry, box);
    }
  }
}

void Source::find(std::span<const plan::Copy> copies) {
  for (const plan::Copy& copy : copies) {
    for_each_read(copy, [&](plan::Index entry) { find_shard(entry); });
  }
}

void Source::expect(const plan::RankSchedule& schedule, bool patchable) const {
  if (!computes_) {
    return;
  }
  std::vector<plan::Index> reads;
  std::set<plan::Index> routes;
  for (const plan::BucketOp& op : schedule.ops) {
    if (op.patchable == patchable && !op.packs.empty()) {
      routes.insert(op.route);
      for (const plan::Copy& copy : op.packs) {
        for_each_read(copy, [&](plan::Index entry) { reads.push_back(entry); });
      }
    }
  }
  // The routes' buckets are packed in turns. Each route may stop inside a large shard of its own,
  // or all may take slices of the same small shards, whose dtype may be twice as wide as the one
  // that is sent.
  computed_.expect(reads, {routes.size(), 2 * std::ssize(routes) * schedule.slot_bytes});
}

void Source::finish(const plan::Copy& copy) const {
  if (computes_) {
    for_each_read(copy, [&](plan::Index entry) { computed_.finish_read(entry); });
  }
}

void Source::find_shard(plan::Index entry) {
  if (!bindings_[entry] && streams()) {
    const std::string& name = parts_[entry].tensor.name;
    const auto bind_item = [&] { bindings_[entry].emplace(spec_of(name, item_), item_, gpu_); };
    run_user_code(rank_, bind_item, "reading the stream");
  } else if (!bindings_[entry]) {
    const Part& part = parts_[entry];
    const Shard& shard = shard_of(entry);
    // With a declared cast, use the view's current dtype: an offloaded copy may have another.
    const DType held = shard.dtype ? to_dtype(shard.view.scalar_type()) : part.tensor.dtype;
    check_cast(part.tensor, held);
    bindings_[entry].emplace(TensorSpec{shard.name, held, part.box.extent}, shard.view, gpu_);
    computes_ |= static_cast<bool>(shard.compute);
  }
}

const Shard& Source::shard_of(plan::Index entry) const {
  return (trainer_.get_shards ? gotten_ : trainer_.shards)[entry];
}

const Binding& Source::readable(plan::Index entry) const {
  if (streams() || !shard_of(entry).compute) {
    return bindings_[entry].value();
  }
  if (const Binding* kept = computed_.find(entry)) {
    return *kept;
  }
  computed_.make_room();
  const Shard& shard = shard_of(entry);
  const auto compute = [&] {
    const at::Tensor values = shard.compute();
    Binding binding(spec_of(shard.name, shard.view), values, gpu_, /*is_computed=*/true);
    if (values.device() != shard.view.device()) {
      throw UsageError(text("the result is on ", values.device(), ", but the shard's view is on ",
                            shard.view.device()));
    }
    computed_.keep(entry, std::move(binding), values.numel() * values.element_size());
  };
  run_user_code(rank_, compute, "computing ", shard.name);
  return *computed_.find(entry);
}

std::map<plan::Index, Box> Source::shares_of(plan::Index entry, const Box& box) const {
  const Box wanted = plan::placed_in(parts_[entry].box, box);
  std::map<plan::Index, Box> shares;
  for (auto [it, end] = by_tensor_.equal_range(parts_[entry].tensor.name); it != end; ++it) {
    if (const std::optional<Box> share = plan::intersection(wanted, parts_[it->second].box)) {
      shares.emplace(it->second, *share);
    }
  }
  return shares;
}

at::Tensor Source::values(plan::Index entry, const Box& box) const {
  const Part& part = parts_[entry];
  if (fits(box, part.box.extent)) {
    return readable(entry).view(box).to(to_scalar_type(part.tensor.dtype));
  }
  at::Tensor joined = allocate_tensor({"", part.tensor.dtype, box.extent}, device(entry));
  for (const auto& [holder, share] : shares_of(entry, box)) {
    view_of(joined, plan::relative_to(plan::placed_in(part.box, box), share))
        .copy_(readable(holder).view(plan::relative_to(parts_[holder].box, share)));
  }
  return joined;
}

at::Tensor Source::held_values(plan::Index entry, const Box& box) const {
  const bool is_computed = !streams() && shard_of(entry).compute;
  return is_computed || !fits(box, parts_[entry].box.extent) ? at::Tensor()
                                                             : bindings_[entry].value().view(box);
}

BoundCopy Source::bind(const plan::Copy& copy) const {
  return readable(copy.entry).bind(parts_[copy.entry], copy);
}

std::vector<BoundCopy> Source::bind(std::span<const plan::Copy> copies) const {
  std::vector<BoundCopy> bound;
  bound.reserve(copies.size());
  for (const plan::Copy& copy : copies) {
    bound.push_back(bind(copy));
    finish(copy);
  }
  return bound;
}

void Source::forget() {
  bindings_.clear();
  gotten_.clear();
  drop_computed();
  reading_.reset();
  held_items_.clear();
  item_.reset();
}

void Source::read(std::size_t end, std::span<const plan::Copy> copies,
                  const std::function<void(plan::Index item)>& look) {
  for (const plan::Index entry : std::exchange(held_items_, {})) {
    bindings_[entry].reset();
  }
  std::set<plan::Index> wanted;
  for (const plan::Copy& copy : copies) {
    wanted.insert(copy.entry);
  }
  Reading& reading = reading_.value();
  while (reading.position() < std::min(end, parts_.size())) {
    const auto entry = static_cast<plan::Index>(reading.position());
    item_ = reading.next();
    if (wanted.contains(entry)) {
      const auto keep = [&] {
        check_reachable(parts_[entry].tensor.name, item_, gpu_);
        item_ = item_.detach().clone();  // the stream may reuse its buffer
      };
      run_user_code(rank_, keep, "reading the stream");
      find_shard(entry);
      held_items_.push_back(entry);
    }
    look(entry);
    item_.reset();
    if (!wanted.contains(entry)) {
      bindings_[entry].reset();
    }
  }
  if (end > parts_.size()) {
    reading.expect_end();
  }
}

void Source::drain() noexcept {
  if (reading_) {
    reading_->drain();
  }
}

std::vector<Shard> Source::shards() const {
  std::vector<Shard> shards = trainer_.shards;
  if (trainer_.get_shards) {
    run_user_code(rank_, [&] { shards = trainer_.get_shards(); }, "the get_shards hook");
  }
  return shards;
}

bool Source::shares_memory_with(const Tensors& tensors) const {
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    bool is_shard;
  };
  std::vector<Extent> extents;
  const auto add = [&](const at::Tensor& tensor, bool is_shard) {
    if (tensor.has_storage() && tensor.storage().data() != nullptr && tensor.numel() > 0) {
      const auto begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
      extents.push_back({begin, begin + span_bytes(tensor), is_shard});
    }
  };
  std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { add(tensor, false); });
  std::ranges::for_each(shards(), [&](const Shard& shard) { add(shard.view, true); });
  std::ranges::sort(extents, {}, &Extent::begin);

  // The highest end so far of the tensors, and of the shards.
  std::array<std::uintptr_t, 2> reach{};
  for (const auto& [begin, end, is_shard] : extents) {
    if (begin < reach[is_shard ? 0 : 1]) {
      return true;
    }
    reach[is_shard ? 1 : 0] = std::max(reach[is_shard ? 1 : 0], end);
  }
  return false;
}

}  // namespace weightcast::sender
