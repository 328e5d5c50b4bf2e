// Transposed experts, as vllm-ascend keeps them, on top of another layout.
#include <utility>

#include "base/text.hpp"
#include "layout/matrices.hpp"
#include "layout/mla.hpp"
#include "layout/quantiser.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace layouts {
namespace {

/// The first layout writes through transposed views, so the pair needs no temporary of its own.
class Transposed final : public Splittable {
 public:
  explicit Transposed(std::shared_ptr<const Layout> first) : first_(std::move(first)) {}

  [[nodiscard]] bool invertible() const override { return first_->invertible(); }
  [[nodiscard]] bool stageable() const override { return first_->stageable(); }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    std::vector<TensorSpec> specs = first_->runtime_specs(canonical);
    for (TensorSpec& spec : specs) {
      if (const std::size_t dims = spec.shape.size(); exchanges(canonical, dims)) {
        std::swap(spec.shape[dims - 2], spec.shape[dims - 1]);
      }
    }
    return specs;
  }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite overwrite) const override {
    if (!first_->in_place()) {
      return first_->restore(untransposed(parameter), overwrite);
    }
    // A bucket holds a few rows, which would land on every cache line of a transposed matrix.
    Tensors canonical = Layout::restore(parameter, Overwrite::whole);
    if (overwrite == Overwrite::part) {
      copy_each(canonical, first_->restore(untransposed(parameter), overwrite));
    }
    return canonical;
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    const Parameter inner = untransposed(parameter);
    if (!first_->in_place()) {
      first_->post_process(inner, canonical);
      return;
    }
    const Tensors views = first_->restore(inner, Overwrite::whole);
    copy_each(views, canonical);
    first_->post_process(inner, views);
  }

  [[nodiscard]] std::optional<Split> split() const override {
    std::optional<Split> split = split_of(*first_);
    if (split) {
      split->rest = std::make_shared<const Transposed>(split->rest);
    }
    return split;
  }

 private:
  /// Whether a runtime tensor of `dims` dimensions is transposed.
  static bool exchanges(const std::vector<LocalTensor>& canonical, std::size_t dims) {
    const TensorSpec& weight = canonical.at(0).spec;
    if (weight.shape.size() < 2) {
      throw UsageError(text(weight.name, weight.shape, " has no two dimensions to transpose"));
    }
    return dims >= weight.shape.size();
  }

  static void copy_each(const Tensors& to, const Tensors& from) {
    for (std::size_t i = 0; i < to.size(); ++i) {
      copy_matrices(to[i], from.at(i));
    }
  }

  /// The parameter as the first layout knows it.
  [[nodiscard]] Parameter untransposed(Parameter parameter) const {
    for (at::Tensor& tensor : parameter.runtime) {
      if (exchanges(parameter.canonical, tensor.dim())) {
        tensor = tensor.transpose(-2, -1);
      }
    }
    parameter.layout = first_;
    return parameter;
  }

  std::shared_ptr<const Layout> first_;
};

}  // namespace
}  // namespace layouts

std::shared_ptr<const Layout> transposed_layout(std::shared_ptr<const Layout> first) {
  if (!first || first == flashinfer_layout() || layouts::is_mla(*first)) {
    throw UsageError(
        "transposed_layout() needs a layout that gives matrices, such as the plain one or a "
        "quantiser; no kernel reads flashinfer or mla transposed");
  }
  return std::make_shared<const layouts::Transposed>(std::move(first));
}

}  // namespace weightcast
