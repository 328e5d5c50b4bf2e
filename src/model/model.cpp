#include "weightcast/model.hpp"

#include <algorithm>
#include <fstream>
#include <system_error>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "model/catalog.hpp"
#include "model/scales.hpp"
#include "model/sides.hpp"
#include "weightcast/error.hpp"
#include "weightcast/family.hpp"

namespace weightcast {
namespace {

constexpr const char* kConfigName = "config.json";

/// Reads one byte past the limit at most, which is enough for Config to refuse the file.
std::string read_config(const std::filesystem::path& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  if (error) {
    throw ModelError(text("cannot read ", path.string(), ": ", error.message(),
                          "; give a Hugging Face folder that has a ", kConfigName));
  }
  std::string json(std::min<std::uintmax_t>(size, kMaxConfigBytes + 1), '\0');
  if (!std::ifstream(path, std::ios::binary).read(json.data(), std::ssize(json))) {
    throw ModelError(text("cannot read ", path.string(), "; check its permissions"));
  }
  return json;
}

std::string known_families() {
  std::vector<std::string> names;
  for (const Family& family : built_in_families()) {
    names.push_back(family.name);
  }
  return text("The known families are ", abridged(names, names.size()),
              ". If the model is built like one of them, name that family, with --family or to "
              "Model::open; otherwise add a "
              "weightcast::Family, as docs/models.md shows");
}

const Family& family_named(std::string_view name) {
  const auto found = std::ranges::find(built_in_families(), name, &Family::name);
  if (found == built_in_families().end()) {
    throw ModelError(text("there is no family \"", name, "\". ", known_families()));
  }
  return *found;
}

/// Both fields must agree where both are given: a classifier has its base model's `model_type`.
const Family& family_of(const Config& config) {
  const std::string type = config.string("model_type");
  const std::vector<std::string> architectures = config.strings("architectures");
  if (type.empty() && architectures.empty()) {
    config.refuse(text("has neither model_type nor architectures. ", known_families()));
  }
  for (const Family& family : built_in_families()) {
    if ((type.empty() || type == family.name) &&
        (architectures.empty() || std::ranges::count(architectures, family.architecture) > 0)) {
      return family;
    }
  }
  config.refuse(text("unknown architecture: model_type is \"", type, "\" and architectures is [",
                     abridged(architectures), "]. ", known_families()));
}

model::Catalog expand(std::string_view json, const std::string& origin, const Family& family) {
  return model::expand(family, Config(json, origin, family.defaults));
}

model::Catalog expand(std::string_view json, const std::string& origin, std::string_view family) {
  return expand(json, origin,
                family.empty() ? family_of(Config(json, origin)) : family_named(family));
}

void check_certain(const model::Catalog& catalog) {
  if (!catalog.doubt.empty()) {
    throw ModelError(text(catalog.config, ": its quantization_config ", catalog.doubt,
                          "; mend its lists of modules, or give the weights, which then decide"));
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
  const std::filesystem::path path = folder / kConfigName;
  return Model(State{expand(read_config(path), path.string(), family)});
}

Model Model::open(const std::filesystem::path& folder, const Family& family) {
  const std::filesystem::path path = folder / kConfigName;
  return Model(State{expand(read_config(path), path.string(), family)});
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
