#include "receiver/restored_parameter.hpp"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include "binding/user_code.hpp"
#include "layout/views.hpp"

namespace weightcast::receiver {
namespace {

std::vector<const void*> addresses_of(const Tensors& tensors) {
  std::vector<const void*> addresses;
  for (const at::Tensor& tensor : tensors) {
    addresses.push_back(tensor.const_data_ptr());
  }
  return addresses;
}

}  // namespace

void check_writable(const std::string& name, const at::Tensor& tensor) {
  if (tensor.numel() > 0 && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    throw UsageError(text(name, " is an expanded view, whose elements share memory"));
  }
}

RestoredParameter::RestoredParameter(const Parameter& parameter, Overwrite overwrite, int rank,
                                     std::optional<int> gpu)
    : parameter_(&parameter), rank_(rank), runtime_addresses_(addresses_of(parameter.runtime)) {
  const auto restore = [&] {
    // Unlike merely turning autograd off, this may also write an engine's inference tensors.
    const c10::InferenceMode inference;
    canonical_ = parameter.layout->restore(parameter, overwrite);
    if (canonical_.size() != parameter.canonical.size()) {
      throw UsageError(text("the layout gave ", canonical_.size(), " tensors for ",
                            parameter.canonical.size(), " canonical ones"));
    }
    for (std::size_t i = 0; i < canonical_.size(); ++i) {
      const TensorSpec& spec = parameter.canonical[i].spec;
      const Binding given(spec, canonical_[i], gpu);
      check_writable(spec.name, canonical_[i]);
      if (!is_foreign(canonical_[i])) {
        landing_.push_back(canonical_[i]);
        bindings_.push_back(given);
        continue;
      }
      landing_.push_back(allocate_tensor(spec, at::kCPU));
      bindings_.emplace_back(spec, landing_[i], gpu);
      if (overwrite == Overwrite::part) {
        landing_[i].copy_(canonical_[i]);
      }
    }
  };
  run_user_code(rank_, restore, "restoring ", parameter.name);
}

void RestoredParameter::copy_from(const RestoredParameter& other) const {
  const c10::InferenceMode inference;
  for (std::size_t i = 0; i < canonical_.size(); ++i) {
    landing_[i].copy_(other.landing_[i]);
  }
}

void RestoredParameter::post_process() const {
  const auto finish = [&] {
    const c10::InferenceMode inference;
    for (std::size_t i = 0; i < canonical_.size(); ++i) {
      zero_boxes(landing_[i], parameter_->canonical[i].padding);
      if (!landing_[i].is_same(canonical_[i])) {
        canonical_[i].copy_(landing_[i]);
      }
    }
    parameter_->layout->post_process(*parameter_, canonical_);
    if (addresses_of(parameter_->runtime) != runtime_addresses_) {
      throw UsageError("the layout moved a runtime tensor; copy into the storage that it has");
    }
  };
  run_user_code(rank_, finish, "post-processing ", parameter_->name);
}

}  // namespace weightcast::receiver
