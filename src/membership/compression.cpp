#include "membership/compression.hpp"

#include <zstd.h>

#include <algorithm>

#include "base/failure.hpp"

namespace weightcast::membership {
namespace {

/// This is more than a manifest of a million tensors needs.
constexpr std::size_t kMaxPlainBytes = std::size_t{512} << 20U;

std::size_t check_zstd(std::size_t result) {
  if (ZSTD_isError(result) != 0) {
    throw Failure(text("zstd failed on a manifest or a view: ", ZSTD_getErrorName(result)));
  }
  return result;
}

/// A block of zstd takes four bytes or more, and holds at most 128 KiB.
constexpr std::size_t kHighestRatio = ZSTD_BLOCKSIZE_MAX / 4;

void check_plain_size(std::size_t bytes, std::size_t most = kMaxPlainBytes) {
  if (bytes > std::min(most, kMaxPlainBytes)) {
    throw Failure("a manifest or a view is malformed, or is past the limit of 512 MiB");
  }
}

}  // namespace

Bytes compress(const Bytes& plain) {
  check_plain_size(plain.size());
  Bytes room(ZSTD_compressBound(plain.size()));
  const std::size_t used = check_zstd(
      ZSTD_compress(room.data(), room.size(), plain.data(), plain.size(), ZSTD_CLEVEL_DEFAULT));
  return {room.data(), room.data() + used};
}

Bytes decompress(const Bytes& compressed) {
  const std::size_t size = ZSTD_getFrameContentSize(compressed.data(), compressed.size());
  // This also refuses zstd's error codes.
  check_plain_size(size, compressed.size() * kHighestRatio);
  Bytes plain(size);
  check_zstd(ZSTD_decompress(plain.data(), size, compressed.data(), compressed.size()));
  return plain;
}

}  // namespace weightcast::membership
