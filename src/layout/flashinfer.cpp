// FlashInfer's TRT-LLM layout for BF16 experts. Rows are shuffled in groups of 32, so that new row
// 32g + 8u + v is old row 32g + 4v + u, and columns are cut into blocks of 64. Before that, the
// rows of `w13` are interleaved: up 0, gate 0, up 1, gate 1.
#include "base/text.hpp"
#include "layout/host.hpp"
#include "layout/matrices.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace layouts {
namespace {

constexpr std::int64_t kBlockColumns = 64;
constexpr std::int64_t kIntermediateMultiple = 128;

bool is_gated(const LocalTensor& local) { return local.role == Role::experts_gate_up; }

/// Moves one matrix, which is `w2` or a half of `w13`, to or from `places`: a view of the runtime
/// tensor that lists the padded matrix in row-major order.
void move_matrix(Toward toward, const at::Tensor& matrix, const at::Tensor& places) {
  const std::int64_t columns = places.size(-2) * kBlockColumns;
  const std::int64_t rows = places.numel() / columns;
  const bool pads = matrix.size(0) != rows || matrix.size(1) != columns;
  const at::Tensor padded = pads ? matrix.new_zeros({rows, columns}) : matrix;
  const at::Tensor real = padded.narrow(0, 0, matrix.size(0)).narrow(1, 0, matrix.size(1));
  // Where nothing is padded, `real` is `matrix`, and ATen skips a copy onto itself.
  if (toward == Toward::runtime) {
    real.copy_(matrix);
    places.copy_(padded.view(places.sizes()));
  } else {
    padded.view(places.sizes()).copy_(places);
    matrix.copy_(real);
  }
}

void move(Toward toward, const Parameter& parameter, const at::Tensor& experts) {
  const at::Tensor& runtime = parameter.runtime.at(0);
  const bool gated = is_gated(parameter.canonical.at(0));
  // The host path trusts these shapes.
  check_spec(parameter.canonical[0].spec, experts);
  check_spec(flashinfer_layout()->runtime_specs(parameter.canonical).front(), runtime);
  if (host::move_blocks(toward, gated, experts, runtime)) {
    return;
  }
  for (std::int64_t expert = 0; expert < experts.size(0); ++expert) {
    // From [block, g, u, v, column] to [g, v, u, block, column].
    const at::Tensor places = runtime[expert].unflatten(1, {-1, 4, 8}).permute({1, 3, 2, 0, 4});
    if (gated) {
      const Tensors halves = experts[expert].chunk(2);
      move_matrix(toward, halves[0], places.slice(2, 1, {}, 2));
      move_matrix(toward, halves[1], places.slice(2, 0, {}, 2));
    } else {
      move_matrix(toward, experts[expert], places);
    }
  }
}

class FlashInfer final : public Layout {
 public:
  [[nodiscard]] bool invertible() const override { return true; }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    const LocalTensor& weight = unquantised_weight(canonical, "flashinfer");
    const auto& [name, dtype, shape] = weight.spec;
    const bool gated = is_gated(weight);
    if (shape.size() != 3 || (!gated && weight.role != Role::experts_down)) {
      throw UsageError(text(name, shape, " is not a stack of experts with the role ",
                            "experts_gate_up or experts_down, which flashinfer needs"));
    }
    if (dtype != DType::bfloat16) {
      throw UsageError(text(name, " is ", dtype, ", but flashinfer takes only bfloat16"));
    }
    if (gated && shape[1] % 2 != 0) {
      throw UsageError(text(name, shape, " has ", shape[1], " rows, which are not two halves"));
    }
    const std::int64_t hidden = gated ? shape[2] : shape[1];
    if (hidden % kBlockColumns != 0) {
      throw UsageError(text(name, shape, " has a hidden size of ", hidden, ", but flashinfer ",
                            "needs a multiple of ", kBlockColumns, "; use another layout"));
    }
    const std::int64_t padded =
        divide_up(gated ? shape[1] / 2 : shape[2], kIntermediateMultiple) * kIntermediateMultiple;
    const std::int64_t blocks = (gated ? hidden : padded) / kBlockColumns;
    return {{name, dtype, {shape[0], blocks, gated ? 2 * padded : hidden, kBlockColumns}}};
  }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite overwrite) const override {
    Tensors canonical = Layout::restore(parameter, Overwrite::whole);
    if (overwrite == Overwrite::part) {
      move(Toward::canonical, parameter, canonical.at(0));
    }
    return canonical;
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    move(Toward::runtime, parameter, canonical.at(0));
  }
};

}  // namespace
}  // namespace layouts

std::shared_ptr<const Layout> flashinfer_layout() {
  static const auto layout = std::make_shared<const layouts::FlashInfer>();
  return layout;
}

}  // namespace weightcast
