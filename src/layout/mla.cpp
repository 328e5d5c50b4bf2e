#include "layout/mla.hpp"

#include "base/text.hpp"
#include "layout/fp8.hpp"
#include "layout/matrices.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace layouts {
namespace {

/// `self_attn.W_UV` for `self_attn.kv_b_proj.weight`.
std::string beside(const std::string& weight, std::string_view name) {
  constexpr std::string_view kOwn = "kv_b_proj.weight";
  return weight.ends_with(kOwn) ? text(weight.substr(0, weight.size() - kOwn.size()), name)
                                : text(weight, '.', name);
}

/// The runtime tensors are the canonical ones, then `W_UK_T` and `W_UV`.
class Mla final : public Layout {
 public:
  explicit Mla(bool stored_fp8) : stored_fp8_(stored_fp8) {}

  [[nodiscard]] bool in_place() const override { return true; }
  [[nodiscard]] bool invertible() const override { return !stored_fp8_; }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    std::vector<TensorSpec> specs =
        stored_fp8_ ? stored_fp8_layout()->runtime_specs(canonical)
                    : std::vector{unquantised_weight(canonical, "mla_layout(plain_layout())").spec};
    const LocalTensor& weight = canonical.front();
    const auto& [name, dtype, shape] = weight.spec;
    const auto [keys, values] = weight.head;
    if (shape.size() != 2 || keys < 1 || values < 1 || shape[0] % (keys + values) != 0) {
      throw UsageError(text(name, shape, " is not a matrix of whole heads, each with ", keys,
                            " rows for keys and ", values, " for values, which mla needs"));
    }
    check_uncut(weight, {keys + values, 1}, "the heads");
    const std::int64_t heads = shape[0] / (keys + values);
    const DType derived = stored_fp8_ ? DType::bfloat16 : dtype;
    specs.push_back({beside(name, "W_UK_T"), derived, {heads, keys, shape[1]}});
    specs.push_back({beside(name, "W_UV"), derived, {heads, shape[1], values}});
    return specs;
  }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite /*unused*/) const override {
    return {parameter.runtime.begin(), parameter.runtime.begin() + std::ssize(parameter.canonical)};
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    const LocalTensor& weight = parameter.canonical.at(0);
    const std::int64_t head_rows = weight.head.key_rows + weight.head.value_rows;
    const auto derive = [&](std::int64_t first_head, const at::Tensor& rows) {
      const at::Tensor heads = rows.unflatten(0, {-1, head_rows});
      const auto runtime = [&](std::size_t index) {
        return parameter.runtime.at(canonical.size() + index).narrow(0, first_head, heads.size(0));
      };
      copy_matrices(runtime(0), heads.slice(1, 0, weight.head.key_rows));
      copy_matrices(runtime(1), heads.slice(1, weight.head.key_rows).transpose(1, 2));
    };
    if (!stored_fp8_) {
      derive(0, canonical.at(0));
      return;
    }
    const Block block = quantisation_of(stored_scales(parameter.canonical).value()).block;
    for (const Slab& slab : slabs(stacked(canonical.at(0)), head_rows)) {
      const at::Tensor rows =
          dequantise(canonical[0], canonical.at(1), block, slab.first_row, slab.rows);
      derive(slab.first_row / head_rows, rows.to(at::kBFloat16));
    }
  }

 private:
  bool stored_fp8_;
};

}  // namespace

bool is_mla(const Layout& layout) { return dynamic_cast<const Mla*>(&layout) != nullptr; }

}  // namespace layouts

std::shared_ptr<const Layout> mla_layout(const std::shared_ptr<const Layout>& first) {
  if (first != plain_layout() && first != stored_fp8_layout()) {
    throw UsageError(
        "mla_layout() keeps kv_b_proj as it arrives, so it takes only plain_layout() or "
        "stored_fp8_layout()");
  }
  return std::make_shared<const layouts::Mla>(first == stored_fp8_layout());
}

}  // namespace weightcast
