// The launches whose instructions count.py counts.

#include "base/text.hpp"
#include "benchmarks/instructions/record.hpp"
#include "kernels/copy_kernels.hpp"

namespace weightcast::benchmark {
namespace {

/// How a tensor holds the bfloat16 elements of a bucket.
struct Form {
  const char* name;
  Shape extent;
  Shape strides;
  DType held = DType::bfloat16;
};

template <typename Kernel>
void record_copy(const char* operation, const Form& form) {
  const std::int64_t elements = form.extent.elements();
  const RandomBytes tensor(4 * elements, 1);
  const RandomBytes bucket(2 * elements, 2);
  kernels::Copy copy = kernels::make_copy(tensor.data(), form.strides, form.held, DType::bfloat16,
                                          {form.extent, 0, elements});
  copy.is_scanned = true;
  copy.kept = copy.packed;
  const kernels::TileTable table({&copy, 1});
  kernels::Scan scan;
  record({text(operation, ", ", form.name),
          elements,
          2 * elements,
          {tensor.region(), bucket.region(), table.bytes(), std::as_bytes(std::span(&scan, 1))}},
         Kernel{table.at(table.bytes().data()), bucket.data(), &scan.digest, &scan.flaws});
}

template <typename Kernel>
void record_copies(const char* operation) {
  for (const Form& form :
       {Form{"dense", {256, 512}, {512, 1}}, Form{"rows of 128 bytes", {2048, 64}, {128, 1}},
        Form{"float32", {256, 512}, {512, 1}, DType::float32},
        Form{"transposed", {256, 512}, {1, 256}}}) {
    record_copy<Kernel>(operation, form);
  }
}

}  // namespace
}  // namespace weightcast::benchmark

int main() try {
  namespace kernels = weightcast::kernels;
  using weightcast::benchmark::record_copies;
  record_copies<kernels::PackKernel>("pack");
  record_copies<kernels::UnpackKernel>("unpack");
  record_copies<kernels::ScanKernel>("scan");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
