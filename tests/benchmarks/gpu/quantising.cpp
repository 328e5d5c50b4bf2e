// Quantise, pack and digest, through the call that a trainer makes for each bucket.
#include <array>

#include "benchmarks/gpu/sections.hpp"
#include "kernels/digest.hpp"
#include "sender/quantising_source.hpp"

namespace weightcast::benchmark {
namespace {

/// A recipe for bfloat16 weights, and how a trainer holds those of one bucket.
struct QuantisedForm {
  const char* name;
  plan::Block block = plan::kFp8Block;
  std::int64_t tensors = 1;
  DType held = DType::bfloat16;
  bool transposed = false;
  /// As for a piece that crosses a bucket's end: one bucket has the scales and the first few codes,
  /// and the next has the rest.
  bool is_cut = false;
};

constexpr auto kQuantisedForms = std::to_array<QuantisedForm>({
    {.name = "fp8-block, dense"},
    {.name = "fp8-block, experts", .tensors = 16},
    {.name = "fp8-block, cut", .is_cut = true},
    {.name = "fp8-block, cast", .held = DType::float32},
    {.name = "fp8-block, transposed", .transposed = true},
    {.name = "fp8-channel", .block = plan::kChannel},
    {.name = "fp8-tensor", .block = plan::kWholeMatrix},
});

/// Enough weights to fill `Sizes::sweep` as bfloat16, and the buckets of their codes and scales.
class QuantisedSweep {
 public:
  QuantisedSweep(const Bench& bench, const QuantisedForm& form, std::int64_t code_bytes)
      : bench_(bench),
        recipe_{{{Quantisation::Format::fp8, form.block, Quantisation::Convention::slime}}},
        device_(device::open(bench.gpu())),
        sums_(device_) {
    const std::int64_t elements = code_bytes / form.tensors;
    const std::int64_t columns = std::min<std::int64_t>(4096, elements / kFp8BlockSide);
    const Shape shape{elements / columns, columns};
    Trainer trainer;
    for (count_ = 0; count_ < bench.sizes.sweep / (2 * code_bytes); ++count_) {
      std::vector<plan::BucketOp> ops(form.is_cut ? 2 : 1);
      for (std::int64_t i = 0; i < form.tensors; ++i) {
        const auto entry = static_cast<plan::Index>(weights_.size());
        const at::ScalarType type = to_scalar_type(form.held);
        weights_.push_back(form.transposed ? bench.random(entry, {shape[1], shape[0]}, type).t()
                                           : bench.random(entry, shape, type));
        trainer.shards.push_back(Shard::whole(text('w', entry), weights_.back()));
        trainer.shards.back().dtype = DType::bfloat16;
        const std::int64_t cut = form.is_cut ? elements / 16 : 0;
        append(ops.front(), entry, plan::Output::scales, 0,
               plan::in_blocks(shape, form.block).elements());
        if (cut > 0) {
          append(ops.front(), entry, plan::Output::values, 0, cut);
        }
        append(ops.back(), entry, plan::Output::values, cut, elements - cut);
      }
      for (plan::BucketOp& op : ops) {
        op.bucket = static_cast<plan::Index>(buckets_.size());
        const auto memory = std::make_shared<at::Tensor>(bench.empty({op.bytes}, at::kByte));
        auto* const start = static_cast<std::byte*>(memory->data_ptr());
        buckets_.push_back({op, *memory, device_->slot_over({memory, start}, op.bytes)});
      }
    }
    source_.emplace(trainer, 0);
    source_->begin();
    for (const Packed& bucket : buckets_) {
      source_->find(bucket.op.packs);
    }
    input_bytes_ = code_bytes * size_of(form.held);
  }

  Measurement time() {
    const Work copies = bench_.copies(count_, input_bytes_);
    const auto count = static_cast<double>(count_);
    const Measurement measurement = measure(
        input_bytes_, bench_.sizes.samples, [&] { return time_once() / count; },
        [&] { return time_kernels(bench_, copies) / count; });
    std::ranges::for_each(buckets_, [&](const Packed& bucket) { check(bucket); });
    return measurement;
  }

 private:
  struct Packed {
    plan::BucketOp op;
    at::Tensor memory;
    std::unique_ptr<device::Slot> slot;
    std::uint64_t sum = 0;
  };

  void append(plan::BucketOp& op, plan::Index entry, plan::Output output, std::int64_t first,
              std::int64_t count) const {
    const Box floats = Box::whole(weights_[entry].sizes());
    const plan::Crop crop{output, recipe_.output_of(output, floats)};
    const std::int64_t offset = plan::divide_up(op.bytes, kRunAlignment) * kRunAlignment;
    op.packs.push_back({entry, floats, first, count, offset,
                        std::make_shared<plan::QuantisedBox>(plan::QuantisedBox{recipe_, crop})});
    op.bytes = offset + (count * size_of(recipe_.coding(output).dtype()));
  }

  /// As in an update, the digests and the flags are fetched after the last bucket.
  double time_once() {
    sender::QuantisingSource quantiser(0);
    std::uint64_t quantised = 0;
    sums_.begin();
    const double time = time_kernels(bench_, [&] {
      for (Packed& bucket : buckets_) {
        bucket.sum = 0;
        quantiser.pack(*source_, bucket.op, *bucket.slot, sums_, bucket.sum, quantised);
      }
    });
    sums_.settle(await);
    quantiser.confirm_finite();
    return time;
  }

  /// The references are the host's quantiser and digest.
  void check(const Packed& bucket) const {
    const at::Tensor found = bench_.operand(bucket.memory).cpu();
    std::uint64_t sum = 0;
    for (const plan::Copy& copy : bucket.op.packs) {
      const at::Tensor weight = bench_.operand(weights_[copy.entry]).cpu().to(at::kBFloat16);
      const at::Tensor expected = quantise(recipe_.encoding.quantisation, weight.contiguous())
                                      .at(static_cast<std::size_t>(copy.quantised->crop.output))
                                      .flatten();
      const at::Tensor run = expected.narrow(0, copy.first, copy.count).view(at::kByte);
      check_same("a bucket", found.narrow(0, copy.offset, run.numel()), run);
      const DType dtype = to_dtype(expected.scalar_type());
      sum += key_of(bucket.op, copy) * kernels::digest(kernels::make_copy(
                                           static_cast<std::byte*>(expected.data_ptr()), {1}, dtype,
                                           dtype, {{expected.numel()}, copy.first, copy.count}));
    }
    if (sum != bucket.sum) {
      throw std::runtime_error("a digest differs from the host's");
    }
  }

  const Bench& bench_;
  plan::Recipe recipe_;
  std::shared_ptr<device::Device> device_;
  DigestSums sums_;
  Tensors weights_;
  std::optional<sender::Source> source_;
  std::vector<Packed> buckets_;
  std::int64_t count_ = 0;        // of the buckets of codes
  std::int64_t input_bytes_ = 0;  // for each of them
};

}  // namespace

void time_quantising(const Bench& bench, Table& table) {
  table.begin_section(
      "Quantise, pack and digest one bucket of codes. The copy is of the floats that they come "
      "from.");
  for (const std::int64_t bytes : bench.sizes.buckets) {
    for (const QuantisedForm& form : kQuantisedForms) {
      table.run_alone(text(describe_bytes(bytes), ' ', form.name),
                      [&] { return QuantisedSweep(bench, form, bytes).time(); });
    }
  }
}

}  // namespace weightcast::benchmark
