#include "layout/formats.hpp"

#include "layout/matrices.hpp"

namespace weightcast::layouts {

bool quantise(plan::Coding coding, const at::Tensor& weight, const at::Tensor& to,
              const at::Tensor& /*largest*/) {
  const auto family = coding.encoding.quantisation.format == Quantisation::Format::int4
                          ? quantise_int4
                          : quantise_fp8;
  return family(coding, stacked(weight), stacked(to));
}

at::Tensor largest_of_each(const at::Tensor& weight) {
  return largest_magnitudes(stacked(weight), {1, weight.size(-1)}).amax({1, 2});
}

}  // namespace weightcast::layouts
