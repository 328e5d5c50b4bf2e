#include "weightcast/model.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/text.hpp"
#include "model/catalog.hpp"
#include "model/folder.hpp"
#include "model/likeness.hpp"
#include "model/scales.hpp"
#include "model/sides.hpp"
#include "weightcast/error.hpp"
#include "weightcast/family.hpp"

namespace weightcast {
namespace {

using model::kConfigName;

std::string known_families() {
  std::vector<std::string> names;
  for (const Family& family : built_in_families()) {
    names.push_back(family.name);
  }
  return text("The known families are ", abridged(names, names.size()),
              ". If the model is built like one of them, name that family, with --family or to "
              "Model::open; otherwise add a "
              "weightcast::Family, as docs/command.md shows");
}

const Family& family_named(std::string_view name) {
  const auto found = std::ranges::find(built_in_families(), name, &Family::name);
  if (found == built_in_families().end()) {
    throw ModelError(text("there is no family \"", name, "\". ", known_families()));
  }
  return *found;
}

/// Both fields must agree where both are given: a classifier has its base model's `model_type`.
bool is_of(const Config& config, const Family& family) {
  const std::string type = config.string("model_type");
  const std::vector<std::string> architectures = config.strings("architectures");
  return (type.empty() ? !architectures.empty() : type == family.name) &&
         (architectures.empty() || std::ranges::count(architectures, family.architecture) > 0);
}

const Family& family_of(const Config& config) {
  const std::string type = config.string("model_type");
  const std::vector<std::string> architectures = config.strings("architectures");
  if (type.empty() && architectures.empty()) {
    config.refuse(text("has neither model_type nor architectures. ", known_families()));
  }
  for (const Family& family : built_in_families()) {
    if (is_of(config, family)) {
      return family;
    }
  }
  const auto [kin, is_alias] = model::find_kinship(config);
  if (is_alias) {
    return family_named(kin);
  }
  if (!kin.empty()) {
    config.refuse(text("the type ", type, " is not a family, but it usually has the tensors of ",
                       kin, "; name that family, with --family or to Model::open"));
  }
  config.refuse(text("unknown architecture: model_type is \"", type, "\" and architectures is [",
                     abridged(architectures), "]. ", known_families()));
}

model::Catalog expand(std::string_view json, const std::string& origin, const Family& family) {
  return model::expand(family, Config(json, origin, family.defaults));
}

/// If the model has weights to adopt, they decide whether it is built like the family.
model::Catalog expand(std::string_view json, const std::string& origin, std::string_view name,
                      bool has_weights = false) {
  const Config bare(json, origin);
  const Family& family = name.empty() ? family_of(bare) : family_named(name);
  const Config config(json, origin, model::defaults_for(bare, family));
  const std::optional<std::string> unlikeness = is_of(config, family)
                                                    ? model::find_extension(config, family)
                                                    : model::find_unlikeness(json, config, family);
  if (!unlikeness) {
    return model::expand(family, config);
  }
  const std::string refusal =
      text(origin, ": cannot take this model for a ", family.name, ", because ", *unlikeness,
           ". If it has just that family's tensors, give its weights, which then decide; otherwise "
           "name the right family, or add one as docs/command.md shows");
  if (!has_weights) {
    throw ModelError(refusal);
  }
  try {
    model::Catalog catalog = model::expand(family, config);
    catalog.refusal = refusal;
    return catalog;
  } catch (const ModelError& error) {
    throw ModelError(text(error.what(), ". The family may be wrong, because ", *unlikeness));
  }
}

model::Catalog expand_folder(const std::filesystem::path& folder, const auto&... family) {
  const std::filesystem::path path = folder / kConfigName;
  const std::string json = model::read_config(path);
  model::check_side_files(folder, Config(json, path.string()));
  return expand(json, path.string(), family...);
}

void check_certain(const model::Catalog& catalog) {
  if (!catalog.refusal.empty()) {
    throw ModelError(catalog.refusal);
  }
  if (!catalog.doubt.empty()) {
    throw ModelError(text(catalog.config, ": its quantization_config ", catalog.doubt,
                          "; fix its lists of modules, or give the weights, which then decide"));
  }
}

}  // namespace

struct Model::State {
  model::Catalog catalog;
  std::vector<std::string> ignored = {};
  std::vector<TensorSpec> tensors = model::with_scales(catalog);
};

Model::Model(State state) : state_(std::make_shared<const State>(std::move(state))) {}

Model Model::open(const std::filesystem::path& folder, std::string_view family) {
  return Model(State{expand_folder(folder, family, model::has_weights(folder))});
}

Model Model::open(const std::filesystem::path& folder, const Family& family) {
  return Model(State{expand_folder(folder, family)});
}

Model Model::parse(std::string_view json, std::string_view family) {
  return Model(State{expand(json, kConfigName, family)});
}

Model Model::parse(std::string_view json, const Family& family) {
  return Model(State{expand(json, kConfigName, family)});
}

const std::string& Model::family() const { return state_->catalog.family; }

const std::vector<TensorSpec>& Model::tensors() const { return state_->tensors; }

void Model::adopt(const std::vector<TensorSpec>& stored) {
  model::Catalog catalog = state_->catalog;
  std::vector<std::string> ignored = model::adopt(catalog, stored);
  *this = Model(State{std::move(catalog), std::move(ignored)});
}

const std::vector<std::string>& Model::ignored() const { return state_->ignored; }

void Model::check(const TrainerSizes& sizes) const {
  check_certain(state_->catalog);
  model::megatron::check(state_->catalog, sizes);
}

void Model::check(const RolloutSizes& sizes) const {
  check_certain(state_->catalog);
  model::vllm::check(state_->catalog, sizes);
}

std::vector<LocalTensor> Model::trainer_tensors(const TrainerSizes& sizes, int rank) const {
  check(sizes);
  return model::with_scales(state_->catalog, model::megatron::shard(state_->catalog, sizes, rank));
}

std::vector<LocalTensor> Model::rollout_tensors(const RolloutSizes& sizes, int rank) const {
  check(sizes);
  return model::with_scales(state_->catalog, model::vllm::shard(state_->catalog, sizes, rank));
}

}  // namespace weightcast
