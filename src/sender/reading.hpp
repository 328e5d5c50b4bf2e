// One pass over a trainer's stream.
#pragma once

#include <optional>
#include <vector>

#include "weightcast/broadcaster.hpp"

namespace weightcast::sender {

/// The dtype in which one of the stream's tensors is sent.
[[nodiscard]] DType dtype_of(const Stream& stream, const TensorSpec& held);

/// Reads a stream once. An exception from it, or an item that contradicts its manifest, is a
/// HookError.
class Reading {
 public:
  /// The stream must outlive this object. It is opened when the first item is read.
  Reading(const Stream& stream, int rank) : stream_(stream), rank_(rank) {}

  /// Reads all of a stream that has no manifest yet.
  [[nodiscard]] std::vector<TensorSpec> learn();

  /// How many items have been read.
  [[nodiscard]] std::size_t position() const { return position_; }
  /// The manifest's next tensor, which is valid until the next call.
  [[nodiscard]] at::Tensor next();
  /// Checks that nothing follows the manifest's last tensor.
  void expect_end();

  /// Reads what a failure left unread, because other ranks may be waiting in its collectives. It
  /// stops if the reader throws again.
  void drain() noexcept;

 private:
  std::optional<Stream::Item> pull();

  const Stream& stream_;
  int rank_;
  Stream::Reader reader_;
  std::size_t position_ = 0;
  bool ended_ = false;
};

}  // namespace weightcast::sender
