// Pack, unpack and digest, through the calls that an update makes for each bucket.
#include <array>

#include "benchmarks/gpu/sections.hpp"
#include "binding/digest_sums.hpp"
#include "kernels/digest.hpp"

namespace weightcast::benchmark {
namespace {

/// How a tensor holds the bfloat16 elements of a bucket, as a matrix of that many `columns`.
struct Form {
  const char* name;
  std::int64_t columns;
  std::int64_t pitch;  ///< the elements that its memory has for each row
  DType held = DType::bfloat16;
  bool transposed = false;
};

constexpr auto kForms = std::to_array<Form>({
    {"dense", 4096, 4096},
    {"strided", 64, 128},
    {"cast", 4096, 4096, DType::float32},
    {"transposed", 2048, 2048, DType::bfloat16, true},
});

std::byte* start_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

/// One tensor and one bucket, which start out with different random values.
class Bucket {
 public:
  Bucket(const Bench& bench, device::Device& device, const Form& form, std::int64_t bytes,
         std::uint64_t seed)
      : bench_(bench),
        seed_(seed),
        extent_{bytes / 2 / form.columns, form.columns},
        strides_(form.transposed ? Shape{1, extent_[0]} : Shape{form.pitch, 1}),
        memory_(bench.random(seed, {extent_[0] * form.pitch}, to_scalar_type(form.held))),
        packed_(bench.random(seed + 1, extent_)),
        slot_(device.slot_over({std::make_shared<at::Tensor>(packed_), start_of(packed_)}, bytes)),
        term_{kernels::make_copy(start_of(memory_), strides_, form.held, DType::bfloat16,
                                 {extent_, 0, extent_.elements()}),
              bench.gpu() ? device::Memory::gpu : device::Memory::host} {}

  // These two take the digest on the way, and it is ready once `sums` has settled.
  void pack(DigestSums& sums) { sums.pack(*slot_, {&term_, 1}, fresh_share()); }
  void unpack(DigestSums& sums) { sums.unpack(*slot_, {&term_, 1}, fresh_share(), await); }
  void add_to(device::Digester& digester) const { digester.add({&term_, 1}); }
  void scan_in(device::Digester& digester) const {
    device::Digester::Term term = term_;
    term.copy.is_scanned = true;
    term.copy.kept = term.copy.packed;
    digester.add({&term, 1});
  }

  // The references are ATen's copies of the first values, and the host's digest.
  void check_packed() const {
    check_same("a bucket", bench_.operand(packed_), as_packed());
    check_digest(sum_);
  }

  void check_unpacked() const {
    const at::Tensor expected = first_memory();
    const at::Tensor bucket = bench_.operand(bench_.random(seed_ + 1, extent_));
    expected.as_strided(extent_, strides_).copy_(bucket);
    check_same("a tensor", bench_.operand(memory_), expected);
    check_digest_of(bucket, sum_);
  }

  void check_digest(std::uint64_t found) const { check_digest_of(as_packed(), found); }

 private:
  [[nodiscard]] std::array<DigestSums::Share, 1> fresh_share() {
    sum_ = 0;
    return {{{0, 1, &sum_}}};
  }

  void check_digest_of(const at::Tensor& packed, std::uint64_t found) const {
    const at::Tensor host = packed.cpu();
    if (found != kernels::digest(kernels::as_packed(term_.copy, start_of(host)))) {
      throw std::runtime_error("a digest differs from the host's");
    }
  }

  [[nodiscard]] at::Tensor first_memory() const {
    return bench_.operand(bench_.random(seed_, memory_.sizes(), memory_.scalar_type()));
  }

  [[nodiscard]] at::Tensor as_packed() const {
    return first_memory().as_strided(extent_, strides_).to(at::kBFloat16).contiguous();
  }

  const Bench& bench_;
  std::uint64_t seed_;
  Shape extent_;
  Shape strides_;
  at::Tensor memory_;
  at::Tensor packed_;
  std::unique_ptr<device::Slot> slot_;
  device::Digester::Term term_;
  std::uint64_t sum_ = 0;
};

/// Enough buckets to fill `Sizes::sweep`. A sample takes each once.
struct Sweep {
  Sweep(const Bench& on, const Form& form, std::int64_t bucket_bytes)
      : bench(on), bytes(bucket_bytes), device(device::open(on.gpu())) {
    for (std::int64_t i = 0; i < bench.sizes.sweep / bytes; ++i) {
      buckets.emplace_back(bench, *device, form, bytes, 2 * i);
    }
  }

  /// Times `work` on each bucket. `after` follows each sample, and is not timed.
  Measurement time(const std::function<void(Bucket&)>& work, const Work& after) {
    const Work copies = bench.copies(std::ssize(buckets), bytes);
    const auto count = static_cast<double>(buckets.size());
    const auto sample = [&] {
      const double time = time_kernels(bench, [&] { std::ranges::for_each(buckets, work); });
      after();
      return time / count;
    };
    return measure(bytes, bench.sizes.samples, sample,
                   [&] { return time_kernels(bench, copies) / count; });
  }

  const Bench& bench;
  std::int64_t bytes;
  std::shared_ptr<device::Device> device;
  std::vector<Bucket> buckets;
};

template <auto Move, auto Check>
Measurement time_move(Sweep sweep) {
  DigestSums sums(sweep.device);
  sums.reserve(sweep.buckets.size());
  const Measurement measurement =
      sweep.time([&](Bucket& bucket) { (bucket.*Move)(sums); }, [&] { sums.settle(await); });
  std::ranges::for_each(sweep.buckets, Check);
  return measurement;
}

template <auto Add>
Measurement time_digest(Sweep sweep) {
  const auto digester = sweep.device->make_digester();
  digester->reserve(sweep.buckets.size());
  std::vector<std::uint64_t> digests;
  const Measurement measurement =
      sweep.time([&](const Bucket& bucket) { (bucket.*Add)(*digester); },
                 [&] { digests = digester->collect(await); });
  for (std::size_t i = 0; i < sweep.buckets.size(); ++i) {
    sweep.buckets[i].check_digest(digests.at(i));
  }
  return measurement;
}

struct Operation {
  const char* name;
  Measurement (*time)(Sweep sweep);
};

constexpr auto kOperations = std::to_array<Operation>({
    {"pack", time_move<&Bucket::pack, &Bucket::check_packed>},
    {"unpack", time_move<&Bucket::unpack, &Bucket::check_unpacked>},
    {"digest", time_digest<&Bucket::add_to>},
    {"scan", time_digest<&Bucket::scan_in>},
});

}  // namespace

void time_buckets(const Bench& bench, Table& table) {
  table.begin_section(
      "One bucket of bfloat16, with its digest. A strided tensor has rows of 128 bytes, and a cast "
      "one is float32.");
  for (const Operation& operation : kOperations) {
    for (const std::int64_t bytes : bench.sizes.buckets) {
      for (const Form& form : kForms) {
        table.run_alone(text(operation.name, ' ', describe_bytes(bytes), ", ", form.name),
                        [&] { return operation.time(Sweep(bench, form, bytes)); });
      }
    }
  }
}

}  // namespace weightcast::benchmark
