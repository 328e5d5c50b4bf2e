// Parameters, and what every layout does unless it says otherwise.
#include "weightcast/layout.hpp"

#include <algorithm>
#include <iterator>
#include <memory>

#include "base/text.hpp"
#include "layout/views.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

class Plain final : public Layout {
 public:
  [[nodiscard]] bool in_place() const override { return true; }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite /*unused*/) const override {
    return parameter.runtime;
  }
  void post_process(const Parameter& /*unused*/, const Tensors& /*unused*/) const override {}
};

}  // namespace

std::shared_ptr<const Layout> plain_layout() {
  static const auto layout = std::make_shared<const Plain>();
  return layout;
}

std::vector<TensorSpec> Layout::runtime_specs(const std::vector<LocalTensor>& canonical) const {
  std::vector<TensorSpec> specs;
  specs.reserve(canonical.size());
  for (const LocalTensor& tensor : canonical) {
    specs.push_back(tensor.spec);
  }
  return specs;
}

Tensors Layout::restore(const Parameter& parameter, Overwrite overwrite) const {
  if (overwrite == Overwrite::part) {
    throw UsageError("a layout that says it is invertible must override restore()");
  }
  const at::Device device = parameter.runtime.empty() ? at::kCPU : parameter.runtime[0].device();
  Tensors canonical;
  for (const LocalTensor& tensor : parameter.canonical) {
    canonical.push_back(allocate_tensor(tensor.spec, device));
  }
  return canonical;
}

Parameter Parameter::from_shards(std::string name, const std::vector<Shard>& shards) {
  Parameter parameter{.name = std::move(name), .canonical = {}, .runtime = {}};
  for (const Shard& shard : shards) {
    if (shard.compute) {
      throw UsageError("an engine cannot receive into " + shard.name + ", which is computed");
    }
    parameter.canonical.push_back({spec_of(shard.name, shard.view), {part_of(shard)}});
    parameter.runtime.push_back(shard.view);
  }
  return parameter;
}

Parameter Parameter::allocate(std::vector<LocalTensor> canonical,
                              std::shared_ptr<const Layout> layout, at::Device device) {
  if (canonical.empty()) {
    throw UsageError("a parameter needs at least one canonical tensor");
  }
  std::string name = canonical.front().spec.name;
  if (!layout) {
    throw UsageError(text(name, " has no layout; use plain_layout()"));
  }
  Parameter parameter{std::move(name), std::move(canonical), {}, std::move(layout)};
  for (const TensorSpec& spec : parameter.layout->runtime_specs(parameter.canonical)) {
    parameter.runtime.push_back(allocate_tensor(spec, device));
  }
  return parameter;
}

std::vector<Parameter> allocate_parameters(std::vector<LocalTensor> tensors, const LayoutRule& rule,
                                           at::Device device) {
  std::vector<Parameter> parameters;
  for (auto first = tensors.begin(); first != tensors.end();) {
    const auto end = std::find_if(first + 1, tensors.end(),
                                  [](const LocalTensor& it) { return it.role != Role::scale; });
    std::vector<LocalTensor> canonical(std::make_move_iterator(first),
                                       std::make_move_iterator(end));
    std::shared_ptr<const Layout> layout = rule(canonical);
    parameters.push_back(Parameter::allocate(std::move(canonical), std::move(layout), device));
    first = end;
  }
  return parameters;
}

}  // namespace weightcast
