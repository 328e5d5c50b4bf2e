// What the MPI, TCP and UCX transports share. They move a buffer in segments, so that a relay
// forwards one segment while the next arrives.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// A send or a receive in progress. Its counts are of bytes from the start of the buffer.
struct Flow {
  Transfer transfer;
  /// The earlier receives that fill some of what this flow sends.
  std::vector<std::shared_ptr<const Flow>> sources = {};
  std::size_t started = 0;
  std::size_t finished = 0;

  [[nodiscard]] bool done() const { return finished == transfer.bytes.size(); }
  /// Whether this flow has yet to write some of `bytes`.
  [[nodiscard]] bool will_fill(std::span<const std::byte> bytes) const;
  /// Up to `most` bytes that have not started, or none while a source has yet to fill them.
  [[nodiscard]] std::span<std::byte> next_segment(std::size_t most) const;
  /// "sending to rank 3".
  [[nodiscard]] std::string describe() const;
};

/// Turns rounds into flows, and a broadcast into a chain from its root. The flows to one peer, and
/// those from it, must move in the order in which they start.
class FlowConnection : public Connection {
 public:
  /// `members` are sorted, and `rank` is among them.
  FlowConnection(const std::vector<int>& members, int rank);

  void post(Round round) final;
  std::size_t poll() final;
  [[nodiscard]] bool established() const final { return established_; }

 private:
  virtual void start(std::shared_ptr<Flow> flow) = 0;
  /// Returns whether anything moved.
  virtual bool advance() = 0;

  void add(const Transfer& transfer);

  int rank_;
  int previous_;  // among the members, in a ring
  int next_;
  bool established_ = false;
  std::deque<std::vector<std::shared_ptr<Flow>>> rounds_;
};

}  // namespace weightcast::transport
