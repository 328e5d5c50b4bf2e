#include "cli/dumps.hpp"

#include <filesystem>
#include <optional>
#include <system_error>

#include "base/text.hpp"
#include "cli/weights.hpp"
#include "weightcast/checkpoint.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> file_of(const Request& request, int rank) {
  const Seat seat(request, rank);
  if (!request.dump || !seat.engine) {
    return std::nullopt;
  }
  return *request.dump / text("engine", *seat.engine, "-rank", seat.rank, ".safetensors");
}

}  // namespace

void prepare_dump(const Request& request, int rank) {
  const std::optional<fs::path> file = file_of(request, rank);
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

void dump_together(Job& job, const Request& request, const std::vector<Parameter>& parameters) {
  try {
    job.together([&] {
      if (const std::optional<fs::path> file = file_of(request, job.rank())) {
        dump(parameters, *file);
      }
    });
  } catch (...) {
    remove_dump(request, job.rank());
    throw;
  }
}

void remove_dump(const Request& request, int rank) {
  std::error_code ignored;
  if (const std::optional<fs::path> file = file_of(request, rank)) {
    fs::remove(*file, ignored);
  }
}

}  // namespace weightcast::cli
