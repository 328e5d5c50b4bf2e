// A Group is a job without weights. Rank 0 is its trainer, and each other rank is an engine by
// itself, so that the job can go on without that rank.
#include "weightcast/group.hpp"

#include "base/fork_safe.hpp"
#include "binding/user_code.hpp"
#include "membership/topology.hpp"
#include "runtime/join.hpp"

namespace weightcast {

class Group::Impl {
 public:
  Impl(std::shared_ptr<World::Backend> world, const Options& options)
      : world_(std::move(world)),
        rank_(world_->rank()),
        on_wait_(as_user_code(rank_, options.on_wait, "the on_wait hook")),
        progress_(world_->open_channel(), {.timeout = options.timeout, .min_engines = 0}, rank_,
                  join_config(*world_, options)) {
    const auto manifest_if = [](bool has_role) {
      return has_role ? std::optional(Bytes()) : std::nullopt;
    };
    runtime::join(
        progress_, *world_,
        {.timeout = options.timeout, .join_timeout = options.join_timeout, .on_wait = on_wait_},
        {[&] { return manifest_if(rank_ == 0); },
         [&](const auto& /*config*/, auto& /*member*/) { return manifest_if(rank_ != 0); }});
  }

  Gathered gather(const std::function<std::string()>& work, std::optional<int> workers) {
    const runtime::ProgressThread::Activity activity(progress_, on_wait_);
    progress_.with_protocol([&](commit::RankProtocol& protocol) {
      protocol.participant().begin({.kind = commit::CallKind::gather, .workers = workers},
                                   Clock::now());
      protocol.participant().announce(Clock::now());
    });
    std::optional<commit::Answer> answer;  // kept, since the loss of a rank starts the attempt over
    while (true) {
      const commit::Instruction instruction = progress_.next().value();
      if (const auto* order = std::get_if<commit::Order>(&instruction)) {
        answer = answer ? answer : run(rank_ < workers.value_or(rank_ + 1) ? work : nullptr);
        answer->stamp = order->stamp;
        progress_.answer(*answer);
      } else if (const auto& outcome = std::get<commit::Outcome>(instruction); outcome.is_final()) {
        return conclude(outcome);
      }
    }
  }

  void drop(const std::vector<int>& ranks, const std::string& reason) {
    const runtime::ProgressThread::Activity activity(progress_, {});
    progress_.with_protocol([&](commit::RankProtocol& protocol) {
      commit::Coordinator* const coordinator = protocol.participant().coordinator();
      if (coordinator == nullptr) {
        throw UsageError("only rank 0 of a Group can drop ranks");
      }
      for (const int rank : ranks) {
        if (rank != 0 && coordinator->members().view().has(rank)) {
          coordinator->members().drop(rank, {Fault::Kind::lost, rank, reason});
        }
      }
      std::ignore = coordinator->members().take_dropped();
      coordinator->send_evictions();
    });
  }

 private:
  /// Ranks with different timeouts would miss one another's heartbeats, so the join compares them.
  static membership::JoinService::Config join_config(const World::Backend& world,
                                                     const Options& options) {
    membership::JoinService::Config config = runtime::require_all(world);
    config.settings = membership::describe_settings({.timeout = options.timeout});
    return config;
  }

  [[nodiscard]] commit::Answer run(const std::function<std::string()>& work) const {
    try {
      std::string result;
      run_user_code(rank_, [&] { result = work ? work() : ""; }, "the work of gather()");
      return {.reply = commit::Prepared{.result = encode(result)}};
    } catch (const std::exception&) {
      return {.fault = current_fault(rank_, "working")};
    }
  }

  static Gathered conclude(const commit::Outcome& outcome) {
    if (outcome.fault) {
      throw_fault(*outcome.fault);
    }
    Gathered gathered;
    for (const auto& [rank, bytes] : outcome.results) {
      gathered.texts[rank] = decode<std::string>(bytes);
    }
    for (const membership::Drop& drop : outcome.stats.dropped) {
      gathered.lost[drop.ranks.front()] = drop.reason;
    }
    return gathered;
  }

  std::shared_ptr<World::Backend> world_;
  int rank_;
  std::function<void()> on_wait_;
  runtime::ProgressThread progress_;
};

Group::Group(const World& world, const Options& options)
    : impl_(make_fork_safe<Impl>(world.backend_, options)) {}
Group::Group(Group&&) noexcept = default;
Group& Group::operator=(Group&&) noexcept = default;
Group::~Group() = default;

Group::Gathered Group::gather(const std::function<std::string()>& work,
                              std::optional<int> workers) {
  if (workers && *workers < 1) {
    throw UsageError("rank 0 always works, so give at least 1 for `workers`");
  }
  return impl_->gather(work, workers);
}

void Group::drop(const std::vector<int>& ranks, const std::string& reason) {
  impl_->drop(ranks, reason);
}

}  // namespace weightcast
