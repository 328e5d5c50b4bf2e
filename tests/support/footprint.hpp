// What this process holds, for tests of leaks.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#ifdef __SANITIZE_ADDRESS__
extern "C" std::size_t __sanitizer_get_current_allocated_bytes();
#endif

namespace weightcast::test {

struct Footprint {
  std::int64_t resident_bytes = 0;  ///< under ASan, which holds back what is freed, the heap's
  std::int64_t segments = 0;        ///< mappings of the library's shared memory
  std::int64_t descriptors = 0;
  std::int64_t threads = 0;

  [[nodiscard]] static Footprint now() {
    const auto entries = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    Footprint footprint{.descriptors = entries("/proc/self/fd"),
                        .threads = entries("/proc/self/task")};
#ifdef __SANITIZE_ADDRESS__
    footprint.resident_bytes = __sanitizer_get_current_allocated_bytes();
#else
    std::int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    footprint.resident_bytes = pages * sysconf(_SC_PAGESIZE);
#endif
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      footprint.segments += line.find("memfd:weightcast") != std::string::npos ? 1 : 0;
    }
    return footprint;
  }
};

}  // namespace weightcast::test
