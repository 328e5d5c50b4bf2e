// Manifests, through to every rank's schedule. They give a PlanError, or a plan that delivers each
// wanted element once and touches nothing outside a bucket or a shard.

#include "base/limits.hpp"
#include "base/options.hpp"
#include "base/tensor.hpp"
#include "fuzz/fuzzer.hpp"
#include "plan/boxes.hpp"
#include "plan/rank_schedule.hpp"

namespace weightcast::fuzz {
namespace {

using plan::Manifest;
using plan::Side;

constexpr int kRanks = 6;

struct Replicas {
  bool train = false;
  std::uint8_t ranks = 0;  ///< a bit for each
  Manifest manifest = {};
};
auto fields(Is<Replicas> auto& it) { return std::tie(it.train, it.ranks, it.manifest); }

struct Job {
  std::vector<Replicas> groups;
  plan::Subset subset = std::nullopt;
  std::uint8_t ranks_per_node = 2;
  std::uint8_t ranks_per_engine = 2;
  bool relays = true;
  bool shares_rings = false;
  std::int64_t bucket_bytes = 64;
  int ring_slots = 4;
  std::int64_t max_open_bytes = 100;
};
auto fields(Is<Job> auto& it) {
  return std::tie(it.groups, it.subset, it.ranks_per_node, it.ranks_per_engine, it.relays,
                  it.shares_rings, it.bucket_bytes, it.ring_slots, it.max_open_bytes);
}

/// For each rank, the first of its run of `length`.
std::vector<int> firsts_of(int length) {
  std::vector<int> firsts(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    firsts[rank] = rank - rank % std::max(length, 1);
  }
  return firsts;
}

/// `manifests` gets one for each of the roster's groups.
plan::Roster enrol(const Job& job, std::vector<const Manifest*>& manifests) {
  const std::vector<int> nodes = firsts_of(job.ranks_per_node);
  plan::Roster roster(nodes, firsts_of(job.ranks_per_engine),
                      {job.shares_rings && job.relays ? nodes : std::vector<int>()});
  for (const Replicas& group : job.groups) {
    const Side side = group.train ? Side::trainer : Side::rollout;
    std::vector<int> ranks;
    for (int rank = 0; rank < kRanks; ++rank) {
      if ((group.ranks >> rank & 1) != 0 && !roster.group_of(side, rank)) {
        ranks.push_back(rank);
      }
    }
    if (!ranks.empty()) {
      roster.add(side, group.manifest, ranks);
      manifests.push_back(&group.manifest);
    }
  }
  return roster;
}

/// A plan may have millions of buckets, which would be slow and show nothing new. So the size gives
/// a few, or else so many that the planner must refuse.
std::int64_t choose_bucket_bytes(const Job& job, const plan::Roster& roster) {
  std::int64_t largest = 0;
  for (const plan::Roster::Tensor& tensor : roster.tensors()) {
    for (const plan::ShardRef& want : tensor.wants) {
      largest =
          std::max(largest, roster.box(want.box).extent.elements() * size_of(tensor.spec.dtype));
    }
  }
  const std::int64_t bytes = std::max(job.bucket_bytes, largest / 16);
  return bytes <= kMaxBucketBytes || job.subset ? bytes : kMinBucketBytes;
}

/// As they travel.
std::int64_t elements_of(const plan::Copy& copy) {
  return (copy.quantised ? copy.quantised->crop.box : copy.box).extent.elements();
}

void check_run(const plan::Copy& copy, const Manifest::Entry& entry, const plan::BucketOp& op) {
  const DType dtype = copy.quantised ? copy.quantised->coding().dtype() : entry.tensor.dtype;
  require(copy.first >= 0 && copy.first + copy.count <= elements_of(copy));
  require(copy.offset >= 0 && copy.offset + copy.count * size_of(dtype) <= op.bytes);
}

/// Whether the manifest's shards of one tensor cover a box of it.
bool covers(const Manifest& manifest, const std::string& tensor, const Box& box) {
  std::vector<const Box*> boxes{&box};
  for (const Manifest::Entry& entry : manifest.entries) {
    if (entry.tensor.name == tensor) {
      boxes.push_back(&entry.box);
    }
  }
  bool covered = true;
  plan::overlay(boxes, [&](const Box& /*cell*/, std::span<const plan::Index> inside) {
    covered &= inside.back() != 0;
  });
  return covered;
}

/// How many elements an entry takes in an update that writes it.
std::int64_t elements_wanted(const Manifest::Entry& entry, plan::Quantiser quantiser) {
  if (quantiser != plan::Quantiser::trainer) {
    return entry.exempt ? 0 : entry.box.extent.elements();
  }
  std::int64_t elements = 0;
  for (const plan::Crop& crop : entry.derivation.value().crops) {
    elements += crop.box.extent.elements();
  }
  return elements;
}

void check_schedule(const plan::RankSchedule& schedule, const Manifest& offered,
                    const Manifest& wanted, bool is_full) {
  std::vector<std::int64_t> delivered(wanted.entries.size());
  for (const plan::BucketOp& op : schedule.ops) {
    require(op.lender || (op.slot < schedule.slots && op.bytes <= schedule.slot_bytes));
    for (const plan::Copy& copy : op.packs) {
      const Manifest::Entry& entry = offered.entries.at(copy.entry);
      check_run(copy, entry, op);
      require(copy.quantised
                  ? covers(offered, entry.tensor.name, plan::placed_in(entry.box, copy.box))
                  : fits(copy.box, entry.box.extent));
    }
    for (const plan::Copy& copy : op.unpacks) {
      const Manifest::Entry& entry = wanted.entries.at(copy.entry);
      check_run(copy, entry, op);
      require(fits(copy.box, entry.box.extent));
      delivered[copy.entry] += copy.count;
    }
  }
  for (std::size_t index = 0; const Manifest::Entry& entry : wanted.entries) {
    const std::int64_t expected = elements_wanted(entry, schedule.quantisers.at(index));
    const std::int64_t count = delivered[index++];
    require(count == expected || (!is_full && count == 0));
  }
}

bool run(const Job& job) {
  try {
    std::vector<const Manifest*> manifests;
    const plan::Roster roster = enrol(job, manifests);
    const Options options{.schedule = job.relays ? Schedule::relay : Schedule::broadcast,
                          .bucket_bytes = choose_bucket_bytes(job, roster),
                          .ring_slots = job.ring_slots,
                          .max_open_bytes = job.max_open_bytes};
    try {
      check_options(options);
    } catch (const UsageError&) {
      return false;
    }
    const plan::Plan plan = make_plan(roster, options, job.subset);
    const Manifest none;
    for (int rank = 0; rank < kRanks; ++rank) {
      const auto manifest_of = [&](Side side) {
        const std::optional<plan::Index> group = roster.group_of(side, rank);
        return group ? manifests[*group] : &none;
      };
      check_schedule(make_schedule(roster, plan, rank, options.ring_slots),
                     *manifest_of(Side::trainer), *manifest_of(Side::rollout), !job.subset);
    }
    return true;
  } catch (const PlanError&) {
    return false;
  }
}

/// One half of a matrix along `dim`, and all of a bias and a scalar.
Manifest half(std::size_t dim, int which) {
  const TensorSpec matrix{"w", DType::bfloat16, {8, 8}};
  const TensorSpec bias{"b", DType::float32, {8}};
  Box box = Box::whole(matrix.shape);
  box.extent[dim] = 4;
  box.offset[dim] = 4 * which;
  return {{{matrix, box}, {bias, Box::whole(bias.shape), 1}, {{"s", DType::int8, {}}, {}, 1}},
          {{"w", 64, false}, {"rest", 40, true}}};
}

}  // namespace

Target make_target() {
  const Job resharded{{{true, 0b000001, half(0, 0)},
                       {true, 0b000010, half(0, 1)},
                       {false, 0b010100, half(1, 0)},
                       {false, 0b101000, half(1, 1)}}};
  Job colocated = resharded;
  colocated.groups[2].ranks = 0b010101;
  colocated.groups[3].ranks = 0b101010;
  colocated.shares_rings = true;
  colocated.subset = {{"w*"}};
  Job streamed = resharded;
  streamed.groups[0].manifest.streamed = streamed.groups[1].manifest.streamed = true;
  streamed.relays = false;
  Job quantised = resharded;
  for (const int holder : {0, 1}) {
    quantised.groups[holder].manifest = half(0, 0);
    quantised.groups[holder].manifest.entries.push_back(half(0, 1).entries[0]);
    Manifest::Entry& entry = quantised.groups[2 + holder].manifest.entries[0];
    entry.derivation = {{},
                        {{plan::Output::values, Box::whole(entry.box.extent)},
                         {plan::Output::scales, Box::whole({1, 1})}}};
  }
  return target_of<Job, run>({resharded, colocated, streamed, quantised});
}

}  // namespace weightcast::fuzz
