#include "sender/reading.hpp"

#include "base/log.hpp"
#include "binding/user_code.hpp"
#include "layout/views.hpp"

namespace weightcast::sender {
namespace {

constexpr const char* kRemedy = "; it must give the same tensors in the same order every time";

}  // namespace

DType dtype_of(const Stream& stream, const TensorSpec& held) {
  return stream.dtype_of ? stream.dtype_of(held) : held.dtype;
}

std::vector<TensorSpec> Reading::learn() {
  std::vector<TensorSpec> manifest;
  try {
    while (const std::optional<Stream::Item> item = pull()) {
      manifest.push_back(spec_of(item->first, item->second));
    }
  } catch (const Error&) {
    drain();
    throw;
  }
  return manifest;
}

at::Tensor Reading::next() {
  const TensorSpec& expected = stream_.manifest.value().at(position_);
  std::optional<Stream::Item> item = pull();
  const auto check = [&] {
    if (!item || item->first != expected.name) {
      throw UsageError(text(item ? "it gave " + item->first : "it ended",
                            " where its manifest has ", expected.name, kRemedy));
    }
    // With a declared cast, the tensor's own dtype may change between updates, as a shard's may.
    const TensorSpec found = spec_of(expected.name, item->second);
    const bool is_cast_alike = found.dtype != expected.dtype && found.shape == expected.shape &&
                               dtype_of(stream_, found) == dtype_of(stream_, expected);
    if (!is_cast_alike) {
      check_spec(expected, item->second);
    }
  };
  run_user_code(rank_, check, "reading the stream");
  return std::move(item.value().second);
}

void Reading::expect_end() {
  if (const std::optional<Stream::Item> item = pull()) {
    throw HookError(rank_, text("rank ", rank_, ": the stream gave ", item->first,
                                " after the end of its manifest", kRemedy));
  }
}

void Reading::drain() noexcept {
  try {
    while (pull()) {
    }
  } catch (const std::exception& error) {
    ended_ = true;
    log::warn(error.what());  // the update has failed already
  }
}

std::optional<Stream::Item> Reading::pull() {
  std::optional<Stream::Item> item;
  if (ended_) {
    return item;
  }
  // A reader that throws for one item may have more, but a stream is never opened twice.
  const auto read = [&] {
    if (!reader_) {
      ended_ = true;
      reader_ = stream_.open();
      ended_ = false;
    }
    item = reader_();
  };
  run_user_code(rank_, read, "reading the stream");
  ended_ = !item;
  position_ += item ? 1 : 0;
  return item;
}

}  // namespace weightcast::sender
