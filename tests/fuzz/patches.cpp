// Patches, for the host's decoder and for a GPU's grid. No patch touches anything outside its run,
// and one that either side has made gives the new version on both.

#include "base/tensor.hpp"
#include "fuzz/fuzzer.hpp"
#include "kernels/patch_runners.hpp"

namespace weightcast::fuzz {
namespace {

using kernels::Copy;
using kernels::GridPatches;
using kernels::HostPatches;

/// A run of a matrix of zeros, whose rows have an element between them.
struct Input {
  DType dtype{};
  std::uint8_t rows = 0;
  std::uint8_t columns = 0;
  bool is_transposed = false;
  std::uint8_t first = 0;
  std::map<std::uint32_t, std::uint8_t> edits = {};  ///< the next version's bytes, by offset
  Bytes patch = {};
};
auto fields(Is<Input> auto& it) {
  return std::tie(it.dtype, it.rows, it.columns, it.is_transposed, it.first, it.edits, it.patch);
}

Bytes zeros_for(const Input& input) {
  return Bytes((input.rows + 1) * (input.columns + 1) * size_of(input.dtype));
}

std::array<Copy, 1> run_in(Bytes& matrix, const Input& input) {
  const Shape extent{input.rows, input.columns};
  const Shape strides =
      input.is_transposed ? Shape{1, input.rows + 1} : Shape{input.columns + 1, 1};
  return {kernels::make_copy(matrix.data(), strides, input.dtype, input.dtype,
                             {extent, input.first, extent.elements() - input.first, 0})};
}

Bytes edited(const Input& input) {
  Bytes matrix = zeros_for(input);
  const auto run = run_in(matrix, input);
  for (const auto& [offset, byte] : input.edits) {
    *address_in(run[0], offset % end_of(run[0])) = std::byte{byte};
  }
  return matrix;
}

template <typename Runner>
Bytes patch_of_edits(const Input& input) {
  Bytes next = edited(input);
  const auto run = run_in(next, input);
  Bytes base(bucket_of(run).size());
  return Runner::make(run, base, 3 * base.size()).value();
}

template <typename Runner>
Bytes patched(const Input& input, const Bytes& patch) {
  Bytes matrix = zeros_for(input);
  kernels::apply_with<Runner>(patch, run_in(matrix, input));
  return matrix;
}

template <typename Runner>
void check(const Input& input, const Bytes& sound) {
  require(patched<Runner>(input, sound) == edited(input));
  Bytes harmed = patched<Runner>(input, input.patch);
  Bytes confined = zeros_for(input);
  kernels::unpack(run_in(confined, input), bucket_of(run_in(harmed, input)).data());
  require(harmed == confined);
}

bool run(const Input& input) {
  // Two tiles show all that more would.
  const std::int64_t elements = input.rows * input.columns;
  if (elements <= input.first || elements * size_of(input.dtype) > 2 * kernels::kPatchTileBytes) {
    return false;
  }
  const Bytes sound = patch_of_edits<HostPatches>(input);
  require(sound == patch_of_edits<GridPatches>(input));
  check<HostPatches>(input, sound);
  check<GridPatches>(input, sound);
  return true;
}

}  // namespace

Target make_target() {
  std::vector<Input> seeds{{DType::uint8, 20, 30},
                           {DType::bfloat16, 9, 7, true, 3},
                           {DType::float32, 1, 100},
                           {DType::int64, 17, 250}};
  for (Input& seed : seeds) {
    for (std::uint32_t edit = 0; edit < 3U * seed.rows; ++edit) {
      seed.edits[edit * 677] = edit % 5 == 0 ? 0x80 : 1;
    }
    seed.patch = patch_of_edits<HostPatches>(seed);
  }
  return target_of<Input, run>(seeds);
}

}  // namespace weightcast::fuzz
