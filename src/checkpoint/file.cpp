#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

namespace weightcast::checkpoint {
namespace {

/// Returns the result of a system call, and retries the call if a signal interrupts it.
auto checked(const auto& call) {
  for (;;) {
    if (const auto result = call(); result >= 0) {
      return result;
    }
    if (errno != EINTR) {
      throw CheckpointError(std::generic_category().message(errno));
    }
  }
}

int open_regular(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  if (status.type() == std::filesystem::file_type::not_found) {
    throw CheckpointError(std::filesystem::is_symlink(path, ignored)
                              ? "it is a symbolic link to a file that is missing"
                              : "it is missing");
  }
  // Opening a pipe would wait for ever.
  if (exists(status) && !is_regular_file(status)) {
    throw CheckpointError("it is not a regular file");
  }
  return checked([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
}

}  // namespace

InputFile::InputFile(const std::filesystem::path& path) : descriptor_(open_regular(path)) {}

InputFile::~InputFile() { ::close(descriptor_); }

Stamp InputFile::stamp() const {
  struct stat status{};
  checked([&] { return ::fstat(descriptor_, &status); });
  const auto nanoseconds = [](const timespec& time) {
    // Unsigned, so that an absurd date wraps.
    const auto seconds = static_cast<std::uint64_t>(time.tv_sec);
    return static_cast<std::int64_t>(seconds * 1'000'000'000 + time.tv_nsec);
  };
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

void InputFile::read(std::int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got =
        checked([&] { return ::pread(descriptor_, into.data(), into.size(), offset); });
    if (got == 0) {
      throw CheckpointError(text("it is truncated: it ends before byte ", offset));
    }
    offset += got;
    into = into.subspan(got);
  }
}

std::string InputFile::read(std::int64_t offset, std::int64_t bytes) const {
  std::string contents(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(contents)));
  return contents;
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      partial_(text(path_.string(), ".partial-", std::random_device()())),
      descriptor_(checked([&] {
        return ::open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      })) {}

OutputFile::~OutputFile() {
  ::close(descriptor_);
  if (!partial_.empty()) {
    ::unlink(partial_.c_str());
  }
}

void OutputFile::write(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    bytes =
        bytes.subspan(checked([&] { return ::write(descriptor_, bytes.data(), bytes.size()); }));
  }
}

void OutputFile::commit() {
  // A network file system may report a full disk only here.
  checked([&] { return ::fsync(descriptor_); });
  checked([&] { return std::rename(partial_.c_str(), path_.c_str()); });
  partial_.clear();
}

}  // namespace weightcast::checkpoint
