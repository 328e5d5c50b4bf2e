// Host memory that other processes can map.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "base/bytes.hpp"

namespace weightcast::device {

/// Memory that other processes can map by its handle, for as long as this lives.
struct Export {
  std::shared_ptr<std::byte> data;
  Bytes handle;
};

/// Zeroed memory with no name in any file system. Only processes of the same user can map it, and
/// it is gone once the last of them has unmapped it or died.
[[nodiscard]] Export make_segment(std::size_t bytes);
/// Throws a Failure if the segment is gone.
[[nodiscard]] std::shared_ptr<std::byte> map_segment(const Bytes& handle);

/// An id that is equal in processes that can map one another's segments.
[[nodiscard]] std::string memory_domain();

}  // namespace weightcast::device
