#include "receiver/staging.hpp"

#include <algorithm>

#include "layout/quantiser.hpp"
#include "layout/views.hpp"
#include "receiver/restored_parameter.hpp"

namespace weightcast::receiver {
namespace {

/// The parameter as codes and scales, if it arrives as those.
std::optional<Parameter> coded_form_of(const Parameter& parameter) {
  return layouts::encoding_of(parameter) ? std::optional(layouts::prequantised(parameter))
                                         : std::nullopt;
}

}  // namespace

bool Staging::is_canonical(const Parameter& parameter) const {
  if (parameter.layout == plain_layout()) {
    return false;
  }
  return parameter.runtime.empty() || !parameter.layout->stageable() ||
         (is_on_host_ && !std::ranges::all_of(parameter.runtime, &at::Tensor::is_cpu));
}

bool Staging::is_on_host(const Parameter& parameter) const {
  return is_on_host_ || parameter.runtime.empty() ||
         !std::ranges::all_of(parameter.runtime, &at::Tensor::is_cuda);
}

bool Staging::prepare(std::span<const Parameter* const> parameters,
                      std::span<const plan::Write> writes, const std::function<void()>& progress) {
  shadows_.clear();
  installed_.clear();
  std::vector<std::optional<Parameter>> shadows(parameters.size());
  std::vector<ShadowBuffers::Original> originals;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (const Parameter& parameter = *parameters[index]; writes[index] != plan::Write::none) {
      for (const at::Tensor& tensor : shadows[index].emplace(outline_of(parameter)).runtime) {
        originals.push_back({tensor, place_of(parameter, tensor)});
      }
    }
  }

  const Tensors memory = buffers_.of(originals, progress);
  shadows_ = std::move(shadows);
  bool has_copied = false;
  for (std::size_t index = 0, next = 0; index < parameters.size(); ++index) {
    if (writes[index] == plan::Write::none) {
      continue;
    }
    Tensors& shadow = shadows_[index].value().runtime;
    for (at::Tensor& tensor : shadow) {
      tensor = memory[next++];
    }
    // Installing copies everything back, also what neither the update nor the layout writes.
    const Parameter& parameter = *parameters[index];
    if (writes[index] == plan::Write::whole && shadows_[index]->layout == plain_layout()) {
      continue;
    }
    if (is_canonical(parameter)) {
      const std::optional<Parameter> coded = coded_form_of(parameter);
      const RestoredParameter live(coded ? *coded : parameter, Overwrite::part, rank_, gpu_);
      copy_each(shadow, live.tensors());
    } else {
      copy_each(shadow, parameter.runtime);
    }
    has_copied = true;
    progress();
  }
  return has_copied;
}

void Staging::install(plan::Index index, const Parameter& parameter) {
  const Tensors& staged = shadow(index).runtime;
  if (is_canonical(parameter)) {
    const std::optional<Parameter> coded = coded_form_of(parameter);
    const RestoredParameter restored(coded ? *coded : parameter, Overwrite::whole, rank_, gpu_);
    copy_each(restored.tensors(), staged);
    restored.post_process();
    return;
  }
  for (std::size_t i = 0; i < staged.size(); ++i) {
    const at::Tensor& tensor = parameter.runtime[i];
    const bool is_block = !is_foreign(tensor) && tensor.is_non_overlapping_and_dense();
    if (!is_block || installed_.emplace(tensor.const_data_ptr(), tensor.nbytes()).second) {
      copy_tensor(tensor, staged[i]);
    }
  }
}

void Staging::free() {
  shadows_.clear();
  buffers_.free();
}

Parameter Staging::outline_of(const Parameter& parameter) const {
  if (!is_canonical(parameter)) {
    return parameter;
  }
  Parameter outline{parameter.name, {}, {}};
  const std::optional<Parameter> coded = coded_form_of(parameter);
  for (const LocalTensor& tensor : (coded ? *coded : parameter).canonical) {
    outline.canonical.push_back({tensor.spec, {}});  // its padding is zeroed when it is installed
    outline.runtime.push_back(allocate_tensor(tensor.spec, at::kMeta));
  }
  return outline;
}

at::Device Staging::place_of(const Parameter& parameter, const at::Tensor& original) const {
  if (original.is_meta()) {  // a canonical tensor
    return is_on_host(parameter) ? at::kCPU : parameter.runtime.front().device();
  }
  return is_on_host_ ? at::kCPU : original.device();
}

}  // namespace weightcast::receiver
