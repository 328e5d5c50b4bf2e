// The built-in layouts, and their names.
#include <algorithm>
#include <cctype>
#include <iomanip>
#include <iterator>
#include <sstream>

#include "base/text.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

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

class Transposed final : public Layout {
 public:
  [[nodiscard]] bool invertible() const override { return true; }

  [[nodiscard]] std::vector<TensorSpec> runtime_specs(
      const std::vector<LocalTensor>& canonical) const override {
    std::vector<TensorSpec> specs = Layout::runtime_specs(canonical);
    for (TensorSpec& spec : specs) {
      const std::size_t dims = spec.shape.size();
      if (dims < 2) {
        throw UsageError(text(spec.name, spec.shape, " has no two dimensions to transpose"));
      }
      std::swap(spec.shape[dims - 2], spec.shape[dims - 1]);
    }
    return specs;
  }

  [[nodiscard]] Tensors restore(const Parameter& parameter, Overwrite overwrite) const override {
    Tensors canonical = Layout::restore(parameter, Overwrite::whole);
    for (std::size_t i = 0; overwrite == Overwrite::part && i < canonical.size(); ++i) {
      canonical[i].copy_(parameter.runtime[i].transpose(-2, -1));
    }
    return canonical;
  }

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    for (std::size_t i = 0; i < canonical.size(); ++i) {
      parameter.runtime[i].copy_(canonical[i].transpose(-2, -1));
    }
  }
};

bool is_experts(const LocalTensor& tensor) {
  return tensor.role == Role::experts_gate_up || tensor.role == Role::experts_down;
}

/// In lower case, and without the spaces around them.
std::vector<std::string> split_names(std::string_view list) {
  std::string words(list);
  std::ranges::transform(words, words.begin(), [](unsigned char letter) {
    return letter == ',' ? ' ' : static_cast<char>(std::tolower(letter));
  });
  std::istringstream stream(words);
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

std::shared_ptr<const Layout> plain_layout() {
  static const auto layout = std::make_shared<const Plain>();
  return layout;
}

std::shared_ptr<const Layout> transposed_layout() {
  static const auto layout = std::make_shared<const Transposed>();
  return layout;
}

LayoutRule layout_rule(std::string_view names) {
  bool transposed = false;
  for (const std::string& name : split_names(names)) {
    if (name != "plain" && name != "transposed") {
      throw UsageError(text("there is no layout ", std::quoted(name), "; use plain or transposed"));
    }
    transposed |= name == "transposed";
  }
  return [transposed](const std::vector<LocalTensor>& canonical) {
    return transposed && is_experts(canonical.front()) ? transposed_layout() : plain_layout();
  };
}

}  // namespace weightcast
