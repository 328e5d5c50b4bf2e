#include "device/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>

#include "base/codec.hpp"
#include "base/failure.hpp"
#include "base/text.hpp"

namespace weightcast::device {
namespace {

/// The owner keeps a descriptor open, and others open that through /proc.
struct SegmentAddress {
  std::int64_t process = 0;
  std::int64_t descriptor = 0;
  std::uint64_t inode = 0;  ///< tells the segment from a later file with that descriptor
};
auto fields(Is<SegmentAddress> auto& it) { return std::tie(it.process, it.descriptor, it.inode); }

void check(bool succeeded, const char* doing) {
  if (!succeeded) {
    const int code = errno;
    const std::string message =
        text(doing, " shared memory failed: ", std::generic_category().message(code));
    if (code == ENOMEM || code == ENOSPC) {
      throw AllocationFailure(message);
    }
    throw Failure(message);
  }
}

class Descriptor {
 public:
  Descriptor(int number, const char* doing) : number_(number) { check(number >= 0, doing); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] struct stat status() const {
    struct stat status{};
    check(fstat(number_, &status) == 0, "examining");
    return status;
  }

 private:
  int number_;
};

/// `kept` lives as long as the mapping.
std::shared_ptr<std::byte> map(const Descriptor& file, std::shared_ptr<void> kept) {
  const auto bytes = static_cast<std::size_t>(file.status().st_size);
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.number(), 0);
  check(data != MAP_FAILED, "mapping");
  return {static_cast<std::byte*>(data),
          [bytes, kept = std::move(kept)](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

Export make_segment(std::size_t bytes) {
  const auto file = std::make_shared<Descriptor>(memfd_create("weightcast", MFD_CLOEXEC), "making");
  check(fchmod(file->number(), S_IRUSR | S_IWUSR) == 0, "protecting");
  // Allocate the pages now: lazily allocated ones would raise SIGBUS if memory ran out.
  check(fallocate(file->number(), 0, 0, static_cast<off_t>(bytes)) == 0, "allocating");
  return {map(*file, file),
          encode(SegmentAddress{getpid(), file->number(), file->status().st_ino})};
}

std::shared_ptr<std::byte> map_segment(const Bytes& handle) {
  const auto address = decode<SegmentAddress>(handle);
  const std::string path = text("/proc/", address.process, "/fd/", address.descriptor);
  // Opening some other file could block or have effects, so it is examined first.
  const Descriptor found(::open(path.c_str(), O_PATH | O_CLOEXEC), "finding");
  if (found.status().st_ino != address.inode || !S_ISREG(found.status().st_mode)) {
    throw Failure("the shared memory is gone");
  }
  const std::string again = text("/proc/self/fd/", found.number());
  return map(Descriptor(::open(again.c_str(), O_RDWR | O_CLOEXEC), "opening"), nullptr);
}

std::string memory_domain() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const auto link = [&](const char* path) { return std::filesystem::read_symlink(path, error); };
  // /proc hides the descriptors of a process that may not dump core.
  if (boot.empty() || link("/proc/self") != text(getpid()) || prctl(PR_GET_DUMPABLE) != 1) {
    std::random_device random;
    return text("alone ", random(), ' ', random());
  }
  return text(boot, link("/proc/self/ns/pid"), link("/proc/self/ns/user"), geteuid(), ' ',
              getegid());
}

}  // namespace weightcast::device
