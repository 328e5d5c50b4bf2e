// Files, with every system call checked. Errors are CheckpointErrors that call the file "it".
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::checkpoint {

/// Runs `work`, and puts the verb and the file's name before any CheckpointError.
auto naming_file(std::string_view verb, const std::filesystem::path& path, const auto& work) {
  try {
    return work();
  } catch (const CheckpointError& error) {
    throw CheckpointError(text("cannot ", verb, ' ', path.string(), ": ", error.what()));
  }
}

/// A file's size and times, which change when it is rewritten or replaced.
struct Stamp {
  std::int64_t bytes = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;  ///< which `cp -p` and `rsync -t` cannot preserve

  bool operator==(const Stamp&) const = default;
};

/// A file read with `pread`. It is not mapped, because a mapped file that shrinks raises SIGBUS.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] Stamp stamp() const;

  void read(std::int64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t bytes) const;

 private:
  int descriptor_;
};

/// A file written under a temporary name beside `path`, and removed unless committed.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes) const;
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_;
};

}  // namespace weightcast::checkpoint
