// Decides whether a job can work with the ranks that ask to join it.
#pragma once

#include <mutex>
#include <set>

#include "membership/view.hpp"

namespace weightcast::membership {

class MemberList;

class Admission {
 public:
  /// `host_transport` is the World's transport for host memory.
  Admission(Options options, Transport host_transport)
      : options_(std::move(options)), host_transport_(host_transport) {}

  /// Checks the initial members' roles, and chooses the transport.
  void settle(View& first) const;

  /// Throws unless the next update could serve a late engine, which would replace any other with
  /// its number. It plans for that engine alone, and only once for engines with equal manifests.
  /// Several threads may call it at once.
  void check(View job, const View& engine);
  /// Adds an engine that has been checked. If the job chose UCX automatically and that engine
  /// cannot use it, the job switches to the World's transport for good.
  void admit(MemberList& members, const View& engine) const;

 private:
  /// Returns why the job, with its late engine, cannot stay on UCX, or nothing if it can.
  [[nodiscard]] std::optional<std::string> reason_to_leave_ucx(const View& job) const;

  Options options_;
  Transport host_transport_;
  std::mutex mutex_;
  std::set<std::multiset<ManifestId>> planned_;
};

}  // namespace weightcast::membership
