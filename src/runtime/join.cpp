#include "runtime/join.hpp"

#include "base/options.hpp"
#include "base/text.hpp"
#include "membership/topology.hpp"
#include "transport/ucx.hpp"

namespace weightcast::runtime {
namespace {

using commit::RankProtocol;
using membership::JoinAbort;

/// After a rank's time has run out, rank 0 has this long to say who is absent.
constexpr std::chrono::seconds kTimeToExplain{1};

template <typename Reply>
Reply ask_root(ProgressThread& progress, int rank, membership::Message question, Seconds timeout) {
  const auto send = [&](membership::Message message) {
    progress.with_protocol(
        [&](RankProtocol& protocol) { protocol.send_to_root(std::move(message)); });
  };
  send(std::move(question));
  std::optional<membership::Message> reply;
  try {
    reply = progress.next_join_message(deadline_in(timeout));
    if (!reply) {
      send(JoinAbort{.waited = timeout.count()});
      reply = progress.next_join_message(Clock::now() + kTimeToExplain);
    }
  } catch (const HookError&) {
    send(JoinAbort{current_fault(rank, "joining")});
    throw;
  }
  if (!reply) {
    throw LostRankError(0, text("rank 0, or a rank that it waits for, did not join within ",
                                timeout.count(), " s; check that every rank makes a Broadcaster"));
  }
  if (const auto* rejected = std::get_if<membership::Rejected>(&*reply)) {
    throw_fault(rejected->fault);
  }
  return std::get<Reply>(std::move(*reply));
}

}  // namespace

membership::JoinService::Config require_all(const World::Backend& world) {
  return {.size = world.size(), .required = world.size()};
}

membership::Accepted join(ProgressThread& progress, const World::Backend& world,
                          const Options& options, const SelfDescription& self) {
  const ProgressThread::Activity activity(progress, options.on_wait);
  const int rank = world.rank();
  // The other ranks wait for this one even if its own timeout is invalid, so it needs time to
  // report that error to them.
  const Seconds timeout =
      is_valid_timeout(options.join_timeout) ? options.join_timeout : Options().join_timeout;

  membership::JoinRequest request{world.self()};
  try {
    check_options(options);
    request.offers = self.offer();
  } catch (const std::exception&) {
    request.fault = current_fault(rank, "describing its tensors");
  }
  const auto config = ask_root<membership::JobConfig>(progress, rank, request, timeout);

  membership::Description description{std::move(request.member), std::nullopt, request.fault};
  try {
    if (!description.fault) {
      membership::check_settings(config.settings, rank, membership::describe_settings(options));
      description.wants = self.describe(config, description.member);
      if (should_load_ucx(description.member, options, world.host_transport(), config.transport)) {
        description.member.ucx = transport::describe_ucx();
      }
    }
  } catch (const std::exception&) {
    description.fault = current_fault(rank, "describing its tensors");
  }
  return ask_root<membership::Accepted>(progress, rank, std::move(description), timeout);
}

}  // namespace weightcast::runtime
