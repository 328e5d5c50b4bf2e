// What a rank and rank 0 say to each other while its Broadcaster joins the job.
//
//   JoinRequest  ->
//                <-  JobConfig, once all of the trainer's manifests are known
//   Description  ->
//                <-  Accepted, once the job has formed
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/fault.hpp"
#include "membership/view.hpp"

namespace weightcast::membership {

struct JoinRequest {
  Member member;
  std::optional<Bytes> offers = std::nullopt;  ///< a trainer rank's packed manifest
  std::optional<Fault> fault = std::nullopt;
};

struct JobConfig {
  int coordinator = 0;  ///< the first trainer rank
  std::string coordinator_name = {};
  std::vector<std::string> settings = {};
  std::vector<Bytes> offers = {};              ///< each distinct trainer manifest
  Transport transport = Transport::automatic;  ///< the job's, once it has formed
};

struct Description {
  Member member;
  std::optional<Bytes> wants = std::nullopt;  ///< a rollout rank's packed manifest
  std::optional<Fault> fault = std::nullopt;
};

struct Accepted {
  Transport transport = Transport::automatic;
  bool is_initial = false;  ///< otherwise the next full update admits the rank
  Bytes view = {};          ///< for the coordinator's rank alone
};

/// From rank 0, at any time. A fault of the kind `dropped` says that another process has the seat.
struct Rejected {
  Fault fault;
  bool is_alone = false;  ///< the job may form, or go on, without this rank
};

/// A rank stops waiting, because its `on_wait` has thrown or else because its time has run out.
struct JoinAbort {
  std::optional<Fault> fault = std::nullopt;
  double waited = 0;
};

using Message = std::variant<JoinRequest, JobConfig, Description, Accepted, Rejected, JoinAbort>;

/// A message is encoded once for all of its addressees.
template <typename Content>
struct Outgoing {
  std::vector<int> to;
  Content message;
};

auto fields(Is<JoinRequest> auto& it) { return std::tie(it.member, it.offers, it.fault); }
auto fields(Is<JobConfig> auto& it) {
  return std::tie(it.coordinator, it.coordinator_name, it.settings, it.offers, it.transport);
}
auto fields(Is<Description> auto& it) { return std::tie(it.member, it.wants, it.fault); }
auto fields(Is<Accepted> auto& it) { return std::tie(it.transport, it.is_initial, it.view); }
auto fields(Is<Rejected> auto& it) { return std::tie(it.fault, it.is_alone); }
auto fields(Is<JoinAbort> auto& it) { return std::tie(it.fault, it.waited); }

}  // namespace weightcast::membership
