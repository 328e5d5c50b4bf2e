// FlashInfer's TRT-LLM layout for BF16 experts. Rows are shuffled in groups of 32, so that new row
// 32g + 8u + v is old row 32g + 4v + u, and columns are cut into blocks of 64. Before that, the
// rows of `w13` are interleaved: up 0, gate 0, up 1, gate 1.
#include <c10/util/accumulate.h>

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

/// Moves a stack of `w2`, or of one half of `w13`, to or from `places`: a view of the runtime
/// tensor as [expert, g, v, u, block, column], which lists each padded matrix in row-major order.
/// The number of operators does not depend on that of the experts, and none makes a temporary.
void move_stack(Toward toward, const at::Tensor& stack, const at::Tensor& places) {
  const auto copy = [&](const at::Tensor& canonical, const at::Tensor& runtime) {
    toward == Toward::runtime ? runtime.copy_(canonical) : canonical.copy_(runtime);
  };
  if (toward == Toward::runtime && stack.numel() != places.numel()) {
    places.zero_();
  }
  // The real rows are some whole groups, some whole runs of the next group, and some single rows.
  at::Tensor rows_left = stack;
  at::Tensor places_left = places;
  for (int level = 0; level < 3; ++level) {
    const std::int64_t step = c10::multiply_integers(places_left.sizes().slice(2, 2 - level));
    const std::int64_t whole = rows_left.size(1) / step;
    if (whole > 0) {
      const at::Tensor target = places_left.narrow(1, 0, whole);
      const at::Tensor rows =
          rows_left.narrow(1, 0, whole * step).unflatten(1, target.sizes().slice(1, 3 - level));
      // Likewise the real columns are some whole blocks, and some single columns.
      const std::int64_t blocks = stack.size(2) / kBlockColumns;
      const std::int64_t columns = stack.size(2) % kBlockColumns;
      if (blocks > 0) {
        copy(rows.narrow(-1, 0, blocks * kBlockColumns).unflatten(-1, {blocks, kBlockColumns}),
             target.narrow(-2, 0, blocks));
      }
      if (columns > 0) {
        copy(rows.narrow(-1, blocks * kBlockColumns, columns),
             target.select(-2, blocks).narrow(-1, 0, columns));
      }
    }
    rows_left = rows_left.slice(1, whole * step);
    if (rows_left.size(1) == 0) {
      return;
    }
    places_left = places_left.select(1, whole);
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
  // From [expert, block, g, u, v, column] to [expert, g, v, u, block, column].
  const at::Tensor places = runtime.unflatten(2, {-1, 4, 8}).permute({0, 2, 4, 3, 1, 5});
  if (!gated) {
    move_stack(toward, experts, places);
    return;
  }
  const Tensors halves = experts.chunk(2, 1);
  move_stack(toward, halves[0], places.slice(3, 1, {}, 2));
  move_stack(toward, halves[1], places.slice(3, 0, {}, 2));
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
