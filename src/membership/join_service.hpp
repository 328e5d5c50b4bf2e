// Rank 0's side of a join, as a state machine with no thread, clock or channel of its own.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "membership/messages.hpp"
#include "membership/seating.hpp"

namespace weightcast::membership {

/// Names the server in a fault of its worker. A hook that failed there is the server's failure.
void blame_server(Fault& fault, const std::string& name);

/// Initial and late ranks send the same messages. The job forms with the initial ranks, which all
/// succeed or all fail. A late rank fails alone, or waits here until the coordinator admits it.
class JoinService {
 public:
  struct Config {
    int size = 1;      ///< how many ranks formed the World
    int required = 1;  ///< the job cannot form without ranks 0 to `required` - 1
    int engines = 0;   ///< how many engines the job needs among the other ranks
    std::vector<std::string> settings = {};
    std::map<int, std::string> servers = {};  ///< their names, by the numbers of their engines
    /// Completes the first view, or throws if the job cannot work.
    std::function<void(View&)> settle = [](View& /*view*/) {};
  };

  explicit JoinService(Config config) : config_(std::move(config)) {}

  void hear(int from, const Message& message);
  void note_departure(int rank);

  /// The engines all of whose ranks have been accepted but not admitted, each in a view of its own.
  [[nodiscard]] std::vector<View> waiting_engines() const;
  /// Whether such an engine still has all of its ranks.
  [[nodiscard]] bool is_waiting(const View& engine) const;
  /// Forgets such an engine, if it still waits, and says whether it did.
  bool take(const View& engine);
  /// The ranks that have come, and are not members.
  [[nodiscard]] std::vector<int> waiting_ranks() const;

  [[nodiscard]] std::vector<Outgoing<Message>> take_outbox() { return std::exchange(outbox_, {}); }

 private:
  struct Progress {
    std::optional<Bytes> offers;
    std::optional<Bytes> wants = std::nullopt;
    bool is_described = false;
    std::optional<Fault> fault = std::nullopt;
  };

  void hear_request(int from, const JoinRequest& request);
  void hear_description(int from, const Description& description);
  void hear_abort(int from, const JoinAbort& abort);
  void note_fault(int rank, const Fault& fault);

  void advance();
  void configure();
  void form();
  /// The required ranks that have yet to send their next message.
  [[nodiscard]] std::vector<int> find_absent() const;
  [[nodiscard]] std::vector<std::vector<ApplicantId>> described_engines() const;
  [[nodiscard]] View view_of(const std::vector<ApplicantId>& ranks) const;

  [[nodiscard]] bool is_initial(int rank) const { return !is_formed_ && rank < config_.size; }
  void forget(int rank);
  void reject(int rank, const Fault& fault);
  void reject_all(const Fault& fault);

  Config config_;
  Applicants applicants_;  // by rank
  std::map<int, Progress> progress_;
  std::optional<JobConfig> job_config_;
  bool is_formed_ = false;
  Transport transport_ = Transport::automatic;
  std::optional<Fault> failure_;
  std::vector<Outgoing<Message>> outbox_;
};

}  // namespace weightcast::membership
