#include "checkpoint/folder.hpp"

#include <xxhash.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "checkpoint/fused_experts.hpp"
#include "checkpoint/json_walk.hpp"
#include "checkpoint/safetensors.hpp"
#include "weightcast/error.hpp"

namespace weightcast::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kSingleFile = "model.safetensors";

std::set<std::string> list_names(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    names.insert(entry->path().filename().string());
  }
  if (error) {
    throw CheckpointError(text("cannot list the folder ", folder.string(), ": ", error.message()));
  }
  return names;
}

/// The weights of a folder that has no index.
std::string only_file(const fs::path& folder, const std::set<std::string>& names) {
  if (names.contains(kSingleFile)) {
    return kSingleFile;
  }
  std::vector<std::string> found;
  bool pickled = false;
  for (const std::string& name : names) {
    // macOS leaves `._NAME` beside the files that it copies.
    if (name.ends_with(".safetensors") && !name.starts_with('.')) {
      found.push_back(name);
    }
    pickled |= name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth");
  }
  if (found.empty()) {
    throw CheckpointError(text(
        folder.string(), " has no safetensors file",
        pickled ? ", only pickled weights (.bin or .pt); convert them with save_pretrained" : ""));
  }
  if (found.size() > 1 || found[0].find("-of-") != std::string::npos) {
    throw CheckpointError(
        text(folder.string(), " has ", abridged(found, 3), ", but ", kIndexFile, " is missing"));
  }
  return found[0];
}

void add_file(Folder& folder, const fs::path& path) {
  naming_file("read", path, [&] {
    const InputFile file(path);
    const Stamp stamp = file.stamp();
    const std::int64_t json_bytes =
        parse_length(file.read(0, std::min(kLengthBytes, stamp.bytes)), stamp.bytes);
    const std::int64_t data = kLengthBytes + json_bytes;
    const std::string json = file.read(data - json_bytes, json_bytes);
    for (Entry& entry : parse_header(json, stamp.bytes - data)) {
      folder.tensors.push_back({std::move(entry.spec), folder.files.size(), data + entry.offset});
    }
    folder.files.push_back({path, stamp});
  });
}

std::map<std::string, std::string> read_index(const fs::path& path) {
  return naming_file("read", path, [&] {
    const InputFile file(path);
    const std::int64_t bytes = file.stamp().bytes;
    if (bytes > kMaxHeaderBytes) {
      throw CheckpointError(
          text("it has ", bytes, " bytes, beyond an index's limit of ", kMaxHeaderBytes));
    }
    return parse_index(file.read(0, bytes));
  });
}

Folder scan_indexed(const fs::path& path, const std::set<std::string>& names) {
  const fs::path index = path / kIndexFile;
  std::map<std::string, std::string> unseen = read_index(index);
  std::set<std::string> files;
  for (const auto& [tensor, file] : unseen) {
    files.insert(file);
  }
  // transformers would load the single file, and vLLM the files in the index.
  if (names.contains(kSingleFile) && !files.contains(kSingleFile)) {
    throw CheckpointError(text(path.string(), " has both ", kSingleFile, " and a ", kIndexFile,
                               " that names other files; remove whichever is stale"));
  }

  Folder folder;
  for (const std::string& file : files) {
    const std::size_t first = folder.tensors.size();
    add_file(folder, path / file);
    for (const StoredTensor& tensor : std::span(folder.tensors).subspan(first)) {
      const auto listed = unseen.extract(tensor.spec.name);
      if (!listed || listed.mapped() != file) {
        throw CheckpointError(text(quote(file), " holds ", quote(tensor.spec.name), ", but ",
                                   index.string(), " does not put it there"));
      }
    }
  }
  if (!unseen.empty()) {
    const auto& [tensor, file] = *unseen.begin();
    throw CheckpointError(
        text(index.string(), " puts ", quote(tensor), " in ", quote(file), ", which lacks it"));
  }
  return folder;
}

/// Reads each run of `box` that is contiguous in the file, for the dimensions from `dim` on.
std::byte* read_runs(const InputFile& file, const TensorSpec& spec, const Box& box, std::size_t dim,
                     std::int64_t start, std::byte* into) {
  std::int64_t stride = size_of(spec.dtype);
  bool one_run = true;
  for (std::size_t inner = dim + 1; inner < spec.shape.size(); ++inner) {
    stride *= spec.shape[inner];
    one_run &= box.extent[inner] == spec.shape[inner];
  }
  const bool scalar = spec.shape.empty();
  const std::int64_t count = scalar ? 1 : box.extent[dim];
  start += scalar ? 0 : box.offset[dim] * stride;
  if (one_run) {
    file.read(start, std::span(into, count * stride));
    return into + count * stride;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    into = read_runs(file, spec, box, dim + 1, start + i * stride, into);
  }
  return into;
}

/// Runs `work` on the file, and refuses what it read if the file is no longer the one scanned.
void read_unchanged(const WeightFile& scanned, const auto& work) {
  naming_file("read", scanned.path, [&] {
    const InputFile file(scanned.path);
    work(file);
    if (file.stamp() != scanned.stamp) {
      throw CheckpointError("it has changed since its header was read");
    }
  });
}

/// When transformers saves the language model of a larger model, it keeps the larger model's prefix
/// in the names.
void drop_language_model_prefix(std::vector<StoredTensor>& stored,
                                const std::vector<TensorSpec>& expected) {
  constexpr std::string_view kNested = "model.language_model.";
  const std::string embedding = "model.embed_tokens.weight";
  const auto name = [](const StoredTensor& tensor) -> const auto& { return tensor.spec.name; };
  if (std::ranges::count(expected, embedding, &TensorSpec::name) == 0 ||
      std::ranges::count(stored, embedding, name) > 0) {
    return;
  }
  for (StoredTensor& tensor : stored) {
    if (tensor.spec.name.starts_with(kNested)) {
      tensor.spec.name.replace(0, kNested.size(), "model.");
    }
  }
}

}  // namespace

Folder Folder::scan(const fs::path& path, const std::vector<TensorSpec>& expected) {
  const std::set<std::string> names = list_names(path);
  Folder folder;
  if (names.contains(kIndexFile)) {
    folder = scan_indexed(path, names);
  } else {
    add_file(folder, path / only_file(path, names));
  }

  naming_file("read", path, [&] {
    drop_language_model_prefix(folder.tensors, expected);
    folder.tensors = split_fused_experts(std::move(folder.tensors), expected);
    const auto name = [](const StoredTensor& tensor) -> const auto& { return tensor.spec.name; };
    std::ranges::sort(folder.tensors, {}, name);
    const auto duplicate = std::ranges::adjacent_find(folder.tensors, {}, name);
    if (duplicate != folder.tensors.end()) {
      throw CheckpointError(text("it has ", quote(duplicate->spec.name),
                                 " both fused and by itself, or under two prefixes"));
    }
  });
  return folder;
}

void Folder::read(const StoredTensor& tensor, const Box& box, std::byte* into) const {
  read_unchanged(files[tensor.file], [&](const InputFile& file) {
    read_runs(file, tensor.spec, box, 0, tensor.offset, into);
  });
}

std::uint64_t Folder::fingerprint() const {
  constexpr std::size_t kSamples = 256;
  constexpr std::int64_t kSampleBytes = 256;

  std::uint64_t hash = 0;
  const auto mix = [&](const std::string& bytes) {
    hash = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
  };
  for (const StoredTensor& tensor : tensors) {
    mix(text(tensor.spec.name, ' ', tensor.spec.dtype, tensor.spec.shape));
  }
  const std::size_t samples = std::min(kSamples, tensors.size());
  for (std::size_t i = 0; i < samples; ++i) {
    const StoredTensor& tensor = tensors[i * tensors.size() / samples];
    const std::int64_t bytes = std::min(kSampleBytes, tensor.spec.bytes());
    read_unchanged(files[tensor.file], [&](const InputFile& file) {
      mix(file.read(tensor.offset + (tensor.spec.bytes() - bytes) / 2, bytes));
    });
  }
  return hash;
}

}  // namespace weightcast::checkpoint
