#include "kernels/host/avx2.hpp"

namespace weightcast::kernels::host {

const Kernels* find_kernels() {
  static constexpr Kernels kAvx2{.transpose = avx2::transpose,
                                 .rows_to_blocks = avx2::rows_to_blocks,
                                 .blocks_to_rows = avx2::blocks_to_rows,
                                 .largest = avx2::largest,
                                 .to_fp8 = avx2::to_fp8,
                                 .to_int4 = avx2::to_int4};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c") ? &kAvx2 : nullptr;
}

}  // namespace weightcast::kernels::host
