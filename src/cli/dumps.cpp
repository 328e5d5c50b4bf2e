#include "cli/dumps.hpp"

#include <filesystem>
#include <optional>
#include <system_error>

#include "base/text.hpp"
#include "weightcast/checkpoint.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> file_of(const Flags& flags, int rank) {
  const Placement placement(flags, rank);
  if (!flags.dump || !placement.engine) {
    return std::nullopt;
  }
  return *flags.dump / text("engine", *placement.engine, "-rank", placement.rank, ".safetensors");
}

}  // namespace

void prepare_dump(const Flags& flags, int rank) {
  const std::optional<fs::path> file = file_of(flags, rank);
  if (!file) {
    return;
  }
  std::error_code error;
  fs::create_directories(file->parent_path(), error);
  if (error) {
    throw CheckpointError(text("cannot make the --dump folder ", file->parent_path().string(), ": ",
                               error.message()));
  }
  if (fs::is_directory(*file, error)) {
    throw CheckpointError(text("cannot write ", file->string(), ": it is a folder"));
  }
  const fs::path probe = text(file->string(), ".probe");
  write_safetensors(probe, {});
  fs::remove(probe);
}

void write_dump(const Flags& flags, int rank, const std::vector<Parameter>& parameters) {
  const std::optional<fs::path> file = file_of(flags, rank);
  if (!file) {
    return;
  }
  NamedTensors tensors;
  for (const Parameter& parameter : parameters) {
    const std::vector<TensorSpec> specs = parameter.layout->runtime_specs(parameter.canonical);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      tensors.emplace_back(specs[i].name, parameter.runtime.at(i));
    }
  }
  write_safetensors(*file, tensors);
}

void remove_dump(const Flags& flags, int rank) {
  std::error_code ignored;
  if (const std::optional<fs::path> file = file_of(flags, rank)) {
    fs::remove(*file, ignored);
  }
}

}  // namespace weightcast::cli
