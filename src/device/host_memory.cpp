#include "device/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <system_error>

#include "base/failure.hpp"
#include "base/text.hpp"

namespace weightcast::device {
namespace {

using Path = std::filesystem::path;

constexpr std::int64_t kMebibyte = std::int64_t{1} << 20U;
constexpr std::int64_t kSliceBytes = 32 * kMebibyte;
/// This margin covers the slices that the host's other processes may take between two checks.
constexpr std::int64_t kMostSpareBytes = 16 * kSliceBytes;

/// The names that one version of cgroups has for a group's files and figures.
struct CgroupNames {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* prefix;  ///< of the figures in memory.stat that count the groups below too
};
constexpr CgroupNames kCgroupV1{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_"};
constexpr CgroupNames kCgroupV2{"sys/fs/cgroup", "memory.max", "memory.current", ""};

/// The number that follows `key` at the start of a line, or without a key the file's first.
std::optional<std::int64_t> read_figure(const Path& path, const std::string& key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  std::int64_t figure = 0;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

/// Every group above this process's own limits it too. A container sees only the last few of them.
void narrow_to_cgroup(const Path& root, const CgroupNames& names, Path group,
                      std::optional<HostRoom>& room) {
  for (;; group = group.parent_path()) {
    const Path folder = root / names.mount / group.relative_path();
    const std::optional<std::int64_t> limit = read_figure(folder / names.limit);
    const std::int64_t unused = limit ? *limit - read_figure(folder / names.usage).value_or(0) : 0;
    if (limit && (!room || unused < room->bytes)) {
      const auto cached = [&](const char* list) {
        return read_figure(folder / "memory.stat", text(names.prefix, list)).value_or(0);
      };
      const std::int64_t bytes = unused + cached("active_file") + cached("inactive_file");
      if (!room || bytes < room->bytes) {
        room = {bytes, text("under its cgroup's limit of ", in_mebibytes(*limit), ", in ",
                            (folder / names.limit).lexically_normal().string())};
      }
    }
    if (!group.has_relative_path()) {
      return;
    }
  }
}

}  // namespace

std::optional<HostRoom> find_host_room(const Path& root) {
  std::optional<HostRoom> room;
  if (const auto kibibytes = read_figure(root / "proc/meminfo", "MemAvailable:")) {
    room = {*kibibytes * 1024, "on its host"};
  }
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty() || controllers == "memory") {
      narrow_to_cgroup(root, controllers.empty() ? kCgroupV2 : kCgroupV1, group, room);
    }
  }
  return room;
}

void check_host_room(std::int64_t bytes, const std::optional<HostRoom>& room, std::int64_t taken) {
  const std::int64_t spare = std::min(bytes, kMostSpareBytes);
  if (room && taken + room->bytes < bytes + spare) {
    const std::int64_t available = std::max<std::int64_t>(taken + room->bytes, 0);
    throw AllocationFailure(text(available / kMebibyte, " MiB are available ", room->where,
                                 ", of which ", in_mebibytes(spare), " must stay free"));
  }
}

std::shared_ptr<std::byte> take_host_memory(
    std::int64_t bytes, const std::function<std::optional<HostRoom>()>& find_room) {
  check_host_room(bytes, find_room());
  const auto size = static_cast<std::size_t>(bytes);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    const std::error_code reason(errno, std::generic_category());
    throw AllocationFailure(text("the kernel refuses to map them (", reason.message(),
                                 "), perhaps because of `ulimit -v`"));
  }
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(start),
                                    [size](std::byte* data) { munmap(data, size); });
  madvise(start, size, MADV_HUGEPAGE);  // this is only a hint, and small pages work too
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  for (std::int64_t at = 0; at < bytes; at += page) {
    if (at > 0 && at % kSliceBytes == 0) {
      check_host_room(bytes, find_room(), at);
    }
    *static_cast<volatile std::byte*>(memory.get() + at) = std::byte{0};
  }
  return memory;
}

std::string in_mebibytes(std::int64_t bytes) {
  return text((bytes + kMebibyte - 1) / kMebibyte, " MiB");
}

}  // namespace weightcast::device
