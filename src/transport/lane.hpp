// What the MPI and UCX transports share: both hand segments to a library that matches them by
// order.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "transport/flows.hpp"

namespace weightcast::transport {

/// Throws a Failure unless a segment of that flow arrived whole.
inline void check_arrival(const Flow& flow, std::size_t arrived, std::size_t expected) {
  if (arrived != expected) {
    throw Failure(text("rank ", flow.transfer.peer, " sent fewer than the ",
                       flow.transfer.bytes.size(), " bytes that were expected"));
  }
}

/// The flows either to one peer or from it, with a window of segments in flight. `Port` makes the
/// library's calls:
///
///     Request start(const Flow&, std::span<std::byte> segment);
///     bool test(Request&, const Flow&, std::size_t bytes);  // whether it has completed
///
/// A flow's first send must wait for its receive. Otherwise a sender could run ahead without limit,
/// and the library would hold all that it sent in the receiver's memory.
template <typename Port>
class Lane {
 public:
  struct Segment {
    std::shared_ptr<Flow> flow;
    std::size_t bytes;
    Port::Request request;
  };

  Lane(Port port, std::size_t segment_bytes, std::size_t window)
      : port_(std::move(port)), segment_bytes_(segment_bytes), window_(window) {}

  void add(std::shared_ptr<Flow> flow) { waiting_.push_back(std::move(flow)); }

  [[nodiscard]] const std::deque<Segment>& in_flight() const { return segments_; }

  /// The oldest flow that has not finished, or null.
  [[nodiscard]] const Flow* oldest() const {
    if (!segments_.empty()) {
      return segments_.front().flow.get();
    }
    return waiting_.empty() ? nullptr : waiting_.front().get();
  }

  /// Returns whether anything moved.
  bool advance() {
    bool moved = false;
    while (finish_segment()) {
      moved = true;
    }
    while (start_segment()) {
      moved = true;
    }
    return moved;
  }

 private:
  bool finish_segment() {
    if (segments_.empty()) {
      return false;
    }
    Segment& first = segments_.front();
    if (!port_.test(first.request, *first.flow, first.bytes)) {
      return false;
    }
    first.flow->finished += first.bytes;
    segments_.pop_front();
    return true;
  }

  bool start_segment() {
    if (waiting_.empty() || segments_.size() == window_) {
      return false;
    }
    Flow& flow = *waiting_.front();
    const std::span<std::byte> bytes = flow.next_segment(segment_bytes_);
    if (bytes.empty()) {
      return false;
    }
    segments_.push_back({waiting_.front(), bytes.size(), port_.start(flow, bytes)});
    flow.started += bytes.size();
    if (flow.started == flow.transfer.bytes.size()) {
      waiting_.pop_front();
    }
    return true;
  }

  Port port_;
  std::size_t segment_bytes_;
  std::size_t window_;
  std::deque<std::shared_ptr<Flow>> waiting_;  // not wholly started
  std::deque<Segment> segments_;
};

}  // namespace weightcast::transport
