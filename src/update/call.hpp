// A trainer rank's call, and what becomes of its source while the update runs.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "update/job.hpp"
#include "update/pipeline/courier.hpp"

namespace weightcast::update {

class Call {
 public:
  /// `errand` is the work of `together()`. `job` must outlive this.
  Call(Job& job, protocol::Request request, std::function<void()> errand = {});

  [[nodiscard]] const protocol::Request& request() const { return request_; }

  /// Runs the trainer's hooks on this thread, for an update that goes on on another. What they
  /// throw comes out of `prepare`, from where it reaches every rank. `free_source` runs if the
  /// shards are done with before the update ends, perhaps twice.
  void take_head_start(std::function<void()> free_source);

  /// Returns once the source can be read. An update that starts over calls it again.
  void prepare(const protocol::Request& announced, Courier& courier);
  void free_source() const { free_source_(); }
  void wind_up(const protocol::Outcome& outcome);

 private:
  void await_source();
  void begin_source();
  void check_agreement(const protocol::Request& announced) const;
  [[nodiscard]] bool others_read_on(const protocol::Outcome& outcome) const;

  Job& job_;
  protocol::Request request_;
  std::function<void()> errand_;
  std::function<void()> free_source_ = [] {};
  bool has_awaited_ = false;
  std::exception_ptr failure_;
  std::shared_ptr<device::Event> source_written_;  // from when it is begun until it is forgotten
};

}  // namespace weightcast::update
