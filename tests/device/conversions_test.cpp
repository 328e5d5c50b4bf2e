// The quantising kernel's arithmetic. The host's twins of a GPU's conversions are compared with
// those that CUDA's headers have for the host.
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "base/mix.hpp"
#include "kernels/codes.hpp"

namespace weightcast::kernels {
namespace {

/// Every upper half of a float32 but a NaN's, with the lower halves around each format's ties.
void for_each_float(const auto& visit) {
  for (std::uint32_t upper = 0; upper <= 0xFFFF && !testing::Test::HasFailure(); ++upper) {
    for (const std::uint32_t tie : {0x0000, 0x1000, 0x3000, 0x8000}) {
      for (const int step : {-1, 0, 1}) {
        const auto value = std::bit_cast<float>((upper << 16U) + tie + step);
        if (!std::isnan(value)) {
          visit(value);
        }
      }
    }
  }
}

TEST(Conversions, Fp8CodesAreCudas) {
  for_each_float([](float value) {
    ASSERT_EQ(fp8_codes(value, -3 * value),
              __nv_cvt_float2_to_fp8x2({value, -3 * value}, __NV_SATFINITE, __NV_E4M3))
        << std::hexfloat << value;
  });
}

TEST(Conversions, SixteenBitFloatsAreCudas) {
  for_each_float([](float value) {
    const __half half = __float2half_rn(value);
    ASSERT_EQ(nearest<Float16>(value), __half_raw(half).x) << std::hexfloat << value;
    ASSERT_EQ(std::bit_cast<std::uint32_t>(value_of<Float16>(__half_raw(half).x)),
              std::bit_cast<std::uint32_t>(__half2float(half)));
    ASSERT_EQ(nearest<BFloat16>(value), __nv_bfloat16_raw(__float2bfloat16_rn(value)).x)
        << std::hexfloat << value;
  });
}

TEST(Conversions, DividingByAScalesReciprocalRoundsAsDivisionDoes) {
  for (std::uint64_t seed = 1; seed <= 2'000'000; ++seed) {
    // Runs of ones and zeros at the end of a fraction make the hardest cases.
    const std::uint64_t bits = mix(seed);
    const auto fraction = [&](unsigned shift) {
      const std::uint32_t run = (1U << ((bits >> (shift + 23)) % 24)) - 1;
      const std::uint32_t own = (bits >> shift) & 0x7F'FFFFU;
      return std::bit_cast<float>(0x3F80'0000U | (seed % 3 == 0 ? own | run : own & ~run));
    };
    const int exponent = static_cast<int>(seed % 120) - 60;
    const float factor = std::ldexp(fraction(0), exponent);
    const Scale scale{factor, factor, 1 / factor};
    ASSERT_TRUE(is_moderate(scale));
    const float value = std::ldexp(fraction(32), exponent + static_cast<int>(seed % 23) - 12);
    ASSERT_EQ(divided_by(scale, value), value / factor) << std::hexfloat << value << ' ' << factor;
    const float tiny = -std::ldexp(value, -static_cast<int>(seed % 211) - 24);
    ASSERT_EQ(fp8_code(divided_by(scale, tiny)), 0x80) << std::hexfloat << tiny << ' ' << factor;
  }
}

}  // namespace
}  // namespace weightcast::kernels
