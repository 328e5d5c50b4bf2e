#include "model/folder.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <system_error>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "model/scheme.hpp"
#include "weightcast/error.hpp"

namespace weightcast::model {
namespace {

/// The files in which vLLM and SGLang look for a quantisation, besides ModelOpt's.
constexpr std::array kQuantisationFiles{"quantize_config.json", "quant_config.json",
                                        "quantization_config.json", "quant_model_description.json"};

/// A dangling symbolic link counts as listed, since an incomplete download leaves those.
bool is_listed(const std::filesystem::path& path) {
  std::error_code unlistable;
  return exists(std::filesystem::symlink_status(path, unlistable));
}

void check_modelopt(const std::filesystem::path& path) {
  const Config file(read_config(path), path.string());
  const Config declared = file.has("quantization") ? file.object("quantization") : file;
  if (declared.has("quant_algo")) {
    refuse_quantisation(file,
                        text("declares ModelOpt's ", declared.string("quant_algo"), " weights"));
  }
  if (declared.has("kv_cache_quant_algo")) {
    refuse_quantisation(file, "declares a quantised KV cache");
  }
  // ModelOpt writes a null for a model that it has left alone.
  if (std::ranges::count(declared.fields(), "quant_algo") == 0) {
    refuse_quantisation(file, "declares a quantisation with no quant_algo");
  }
}

}  // namespace

std::string read_config(const std::filesystem::path& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  if (error) {
    throw ModelError(text("cannot read ", path.string(), ": ", error.message(),
                          "; give a Hugging Face folder that has a ", path.filename().string()));
  }
  std::string json(std::min<std::uintmax_t>(size, kMaxConfigBytes + 1), '\0');
  if (!std::ifstream(path, std::ios::binary).read(json.data(), std::ssize(json))) {
    throw ModelError(text("cannot read ", path.string(), "; check its permissions"));
  }
  return json;
}

bool has_weights(const std::filesystem::path& folder) {
  std::error_code unlistable;
  return std::ranges::any_of(
      std::filesystem::directory_iterator(folder, unlistable),
      [](const auto& entry) { return entry.path().extension() == ".safetensors"; });
}

void check_side_files(const std::filesystem::path& folder, const Config& config) {
  if (config.has("quantization_config")) {
    return;  // engines prefer the config's quantisation to these files
  }
  if (const std::filesystem::path path = folder / "hf_quant_config.json"; is_listed(path)) {
    check_modelopt(path);
  }
  for (const char* name : kQuantisationFiles) {
    if (is_listed(folder / name)) {
      refuse_quantisation(config, text("has no quantization_config, but ", name,
                                       " beside it declares a quantisation"));
    }
  }
}

}  // namespace weightcast::model
