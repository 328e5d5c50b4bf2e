// Allocates large amounts of host memory safely. Linux overcommits, so an allocation that succeeds
// may still get the process killed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace weightcast::device {

/// How much more memory this process can use before the kernel kills something.
struct HostRoom {
  std::int64_t bytes = 0;  ///< with the file cache, which the kernel would give up
  std::string where;       ///< "on its host", or which cgroup's limit is tighter than that
};

/// Reads `proc` and `sys/fs/cgroup` under `root`. Returns nothing if neither gives a figure.
[[nodiscard]] std::optional<HostRoom> find_host_room(const std::filesystem::path& root = "/");

/// Throws an AllocationFailure unless that many bytes fit with some to spare. The process has
/// `taken` some of them already.
void check_host_room(std::int64_t bytes, const std::optional<HostRoom>& room,
                     std::int64_t taken = 0);

/// Page-aligned memory, all of whose pages exist. Other processes may be taking theirs at the same
/// time, so `find_room` is asked again before each slice. Throws an AllocationFailure that says
/// how much is available and where, and then holds nothing.
[[nodiscard]] std::shared_ptr<std::byte> take_host_memory(
    std::int64_t bytes, const std::function<std::optional<HostRoom>()>& find_room);

/// "3 MiB", rounded up.
[[nodiscard]] std::string in_mebibytes(std::int64_t bytes);

}  // namespace weightcast::device
