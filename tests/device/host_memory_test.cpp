// How much host memory there is, read from made-up copies of the kernel's files, and taking it.
#include "device/host_memory.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "base/failure.hpp"
#include "base/throws.hpp"

namespace weightcast::test {
namespace {

constexpr std::int64_t kMiB = std::int64_t{1} << 20U;

class HostMemory : public testing::Test {
 protected:
  HostMemory() { write("proc/meminfo", "MemTotal: 4096000 kB\nMemAvailable: 1024000 kB\n"); }
  ~HostMemory() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const auto&... content) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text(content...);
  }
  device::HostRoom room() const { return device::find_host_room(root).value(); }

  const std::filesystem::path root = text(testing::TempDir(), "host_memory.", getpid());
};

TEST_F(HostMemory, TheTightestOfTheHostAndTheCgroupsAboveCounts) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(room().bytes, 1000 * kMiB);
  EXPECT_EQ(room().where, "on its host");

  write("sys/fs/cgroup/job/memory.max", 800 * kMiB);
  write("sys/fs/cgroup/job/memory.current", 700 * kMiB);
  write("sys/fs/cgroup/job/memory.stat", "file ", 600 * kMiB, "\ninactive_file ", 20 * kMiB,
        "\nactive_file ", 3 * kMiB);
  EXPECT_EQ(room().bytes, 123 * kMiB);
  EXPECT_THAT(room().where, testing::ContainsRegex("limit of 800 MiB, in .*/job/memory.max"));
}

TEST_F(HostMemory, AContainerHasItsVersion1CgroupAtTheMountPoint) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", 500 * kMiB);
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", 400 * kMiB);
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file ", 7 * kMiB);
  EXPECT_EQ(room().bytes, 107 * kMiB);
}

TEST_F(HostMemory, WhatIsTakenIsResident) {
  constexpr std::int64_t kBytes = (5 * kMiB) + 1;
  const auto memory = device::take_host_memory(kBytes, [] { return device::find_host_room(); });
  std::vector<unsigned char> pages((kBytes / getpagesize()) + 1);
  ASSERT_EQ(mincore(memory.get(), kBytes, pages.data()), 0);
  EXPECT_EQ(std::ranges::count(pages, 0), 0);
}

TEST_F(HostMemory, AProcessGivesUpWhenOthersTakeTheRoomMeanwhile) {
  std::int64_t available = 300 * kMiB;
  const auto find_room = [&] { return device::HostRoom{available -= 100 * kMiB, "here"}; };
  EXPECT_THAT([&] { std::ignore = device::take_host_memory(100 * kMiB, find_room); },
              throws<AllocationFailure>("132 MiB are available here"));
}

}  // namespace
}  // namespace weightcast::test
