// Join and commit messages, fed to real ranks while they join and update. No bytes make a rank
// throw, and none keep an attempt open past its deadline.
#include <deque>

#include "commit/rank_protocol.hpp"
#include "fuzz/fuzzer.hpp"
#include "membership/admission.hpp"
#include "membership/manifests.hpp"

namespace weightcast::fuzz {
namespace {

using commit::Answer;
using commit::AnyMessage;
using commit::CallKind;
using commit::Order;
using commit::Participant;
using commit::Phase;
using commit::RankProtocol;
using commit::Request;
using control::Envelope;

// Ranks 0 and 1 are the trainer, 2 and 3 are engine 0, 4 is engine 1, and 5 is a late engine.
constexpr int kTrainers = 2;
constexpr int kInitialRanks = 5;
constexpr int kRanks = 6;
constexpr std::chrono::seconds kTimeout{8};

/// A message that its sender's state machines never made.
struct Forgery {
  std::uint8_t from = 0;
  std::uint8_t to = 0;
  std::variant<AnyMessage, Bytes> content = {};  ///< to seal, or as it travels
};
auto fields(Is<Forgery> auto& it) { return std::tie(it.from, it.to, it.content); }

/// Each rank hears the real messages that were on their way, and answers them.
struct Delivery {
  std::uint8_t rounds = 1;
  std::uint8_t deaf = 0;  ///< a bit for each rank that loses them instead
};
auto fields(Is<Delivery> auto& it) { return std::tie(it.rounds, it.deaf); }

struct Wait {
  std::uint8_t seconds = 0;
};
auto fields(Is<Wait> auto& it) { return std::tie(it.seconds); }

/// The channel tells the other ranks that this one is down, or else out of reach.
struct Loss {
  std::uint8_t rank = 0;
  bool is_alive = false;
};
auto fields(Is<Loss> auto& it) { return std::tie(it.rank, it.is_alive); }

using Event = std::variant<Delivery, Forgery, Request, Wait, Loss>;

struct Script {
  bool is_staged = false;
  bool drops_engines = false;
  bool has_server = false;  ///< engine 1
  std::vector<Event> events = {};
};
auto fields(Is<Script> auto& it) {
  return std::tie(it.is_staged, it.drops_engines, it.has_server, it.events);
}

membership::Member member_of(int rank) {
  if (rank < kTrainers) {
    return {.host = "a", .seat = {std::nullopt, rank, kTrainers}};
  }
  const membership::Seat seat =
      rank < 4 ? membership::Seat{0, rank - 2, 2} : membership::Seat{rank - 3};
  return {.host = "b", .seat = seat, .engine_number = seat.engine};
}

std::optional<Bytes> manifest_if(bool has_role) {
  static const Bytes kPacked = membership::pack_manifest({{{{"w", DType::int8, {}}, {}}}, {{"w"}}});
  return has_role ? std::optional(kPacked) : std::nullopt;
}

class Job {
 public:
  explicit Job(const Script& script) {
    commit::Rules rules{0, kTimeout, script.is_staged ? Mode::staged : Mode::in_place,
                        script.drops_engines ? std::optional(1) : std::nullopt};
    if (script.has_server) {
      rules.servers[1] = "server";
    }
    const membership::JoinService::Config config{
        .size = kInitialRanks,
        .required = kTrainers,
        .engines = 2,
        .settle = [&](commit::View& first) { admission_.settle(first); }};
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks_.emplace_back(rules, rank, config)
          .send_to_root(membership::JoinRequest{member_of(rank), manifest_if(rank < kTrainers)});
      follow(ranks_.back());
    }
  }

  void play(const Forgery& forgery) {
    const auto* message = std::get_if<AnyMessage>(&forgery.content);
    const int from = forgery.from % (kRanks + 1);
    if (const int to = forgery.to % kRanks; to != from) {
      deliver(to, {from,
                   message != nullptr ? commit::seal(*message) : std::get<Bytes>(forgery.content)});
    }
  }
  void play(const Delivery& delivery) {
    for (int round = 0; round < delivery.rounds % 64; ++round) {
      for (const auto& [to, envelope] : std::exchange(on_the_way_, {})) {
        if ((delivery.deaf >> to & 1) == 0) {
          deliver(to, envelope);
        }
      }
    }
  }
  void play(const Request& request) {
    for (int rank = 0; rank < kTrainers && request.kind != CallKind::setup && !request.workers;
         ++rank) {
      if (is_accepted_[rank] && !ranks_[rank].participant().is_engaged()) {
        begin(ranks_[rank], request);
        follow(ranks_[rank]);
      }
    }
  }
  void play(const Wait& wait) {
    for (int second = 0; second < wait.seconds % 16; ++second) {
      now_ += std::chrono::seconds(1);
      for (RankProtocol& rank : ranks_) {
        rank.participant().tick(now_);
        follow(rank);
      }
    }
  }
  void play(const Loss& loss) {
    const int from = loss.rank % kRanks;
    for (int to = 0; to < kRanks; ++to) {
      if (to != from) {
        deliver(
            to,
            {from, {}, loss.is_alive ? Envelope::Kind::disconnected : Envelope::Kind::peer_down});
      }
    }
  }

  /// With every message lost from now on, each engine that is dropped may cost a timeout.
  void require_an_end() {
    const auto is_engaged = [](RankProtocol& it) { return it.participant().is_engaged(); };
    for (auto left = 4 * kTimeout.count(); std::ranges::any_of(ranks_, is_engaged); --left) {
      require(left > 0);
      play(Wait{1});
      on_the_way_.clear();
    }
  }

 private:
  void deliver(int to, const Envelope& envelope) {
    ranks_[to].hear(envelope, now_);
    follow(ranks_[to]);
  }

  void begin(RankProtocol& rank, const Request& request) {
    Participant& participant = rank.participant();
    participant.begin(request, now_);
    if (rank.join_service() != nullptr && participant.coordinator() != nullptr &&
        request.kind == CallKind::update) {
      membership::MemberList& members = participant.coordinator()->members();
      for (const commit::View& engine : rank.join_service()->waiting_engines()) {
        require(rank.join_service()->take(engine));
        if (is_fit(members.view(), engine)) {
          members.admit(engine);
        }
      }
    }
    participant.announce(now_);
  }

  bool is_fit(const commit::View& job, const commit::View& engine) try {
    admission_.check(job, engine);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }

  /// Returns whether the rank had a join message to act on.
  bool go_on_joining(RankProtocol& rank) {
    const int id = rank.participant().rank();
    const std::optional<membership::Message> reply = rank.next_join_message();
    if (reply && std::holds_alternative<membership::JobConfig>(*reply)) {
      rank.send_to_root(membership::Description{member_of(id), manifest_if(id >= kTrainers)});
    } else if (const auto* accepted =
                   reply ? std::get_if<membership::Accepted>(&*reply) : nullptr) {
      is_accepted_[id] = true;
      if (accepted->is_initial) {
        begin(rank, {.kind = CallKind::setup});
      }
    }
    return reply.has_value();
  }

  /// Joins, answers yes to every order, and posts the outbox.
  void follow(RankProtocol& rank) {
    Participant& participant = rank.participant();
    const int id = participant.rank();
    for (bool is_busy = true; is_busy;) {
      for (const auto& [ranks, message] : rank.take_outbox(now_)) {
        const Envelope envelope{id, commit::seal(message)};
        for (const int to : ranks) {
          if (to >= 0 && to < kRanks) {
            on_the_way_.emplace_back(to, envelope);
          }
        }
      }
      if (id >= kTrainers && is_accepted_[id] && !participant.is_engaged()) {
        participant.listen(0, now_);
      }
      participant.tick(now_);
      const std::optional<commit::Instruction> instruction = participant.next_instruction();
      if (const auto* order = instruction ? std::get_if<Order>(&*instruction) : nullptr) {
        participant.answer(
            {.stamp = order->stamp,
             .phase = order->phase(),
             .reply = commit::Prepared{.has_streams = true, .is_disconnected = true}});
      }
      is_busy = go_on_joining(rank) || instruction;
    }
  }

  membership::Admission admission_{{}, Transport::mpi};
  std::deque<RankProtocol> ranks_;
  std::array<bool, kRanks> is_accepted_{};
  std::vector<std::pair<int, Envelope>> on_the_way_;
  commit::Time now_;
};

bool run(const Script& script) {
  Job job(script);
  for (const Event& event : script.events) {
    std::visit([&](const auto& what) { job.play(what); }, event);
  }
  job.require_an_end();
  return true;
}

Forgery forge(std::uint8_t from, std::uint8_t to, AnyMessage message) {
  return {from, to, std::move(message)};
}

std::vector<Forgery> join_forgeries() {
  const Fault fault{Fault::Kind::hook, 3, "no"};
  membership::View view;
  view.add(1, member_of(1), manifest_if(true), manifest_if(true));
  return {forge(6, 0, membership::JoinRequest{member_of(5)}),
          forge(5, 0, membership::Description{member_of(5), manifest_if(true)}),
          forge(3, 0, membership::JoinAbort{fault}),
          forge(0, 1, membership::JobConfig{.coordinator = 1}),
          forge(0, 1, membership::Accepted{Transport::mpi, true, pack_view(view)}),
          forge(0, 4, membership::Rejected{fault})};
}

/// One of each message, as it might come in that phase of the first update, once that has admitted
/// the late engine.
std::vector<Forgery> commit_forgeries(Phase phase) {
  const commit::Stamp stamp{.attempt = 1, .epoch = 1};
  const Fault fault{Fault::Kind::transport, 4, "cut"};
  const Answer answer{.stamp = stamp,
                      .phase = phase,
                      .reply = commit::Transferred{{.arrived = {{1, 0}}}},
                      .spans = {{"w"}}};
  return {forge(0, 2, Order{stamp, commit::Resume()}),
          forge(4, 0, answer),
          forge(4, 0, Answer{.stamp = stamp, .phase = phase, .fault = fault}),
          forge(0, 3, commit::Outcome{.stamp = stamp, .reached = phase, .fault = fault}),
          forge(2, 0, commit::Heartbeat{.stamp = stamp, .transport_fault = fault}),
          forge(0, 2, commit::LeaderHeartbeat{stamp, true}),
          forge(3, 0, commit::AbortRequest{stamp.attempt, fault}),
          forge(1, 0, commit::Ping{stamp.attempt}),
          forge(0, 1, commit::Ping{stamp.attempt}),
          forge(0, 4, commit::Evict{fault}),
          forge(4, 0, commit::Leave{}),
          {4, 0, commit::seal(answer)}};
}

}  // namespace

Target make_target() {
  std::vector<Script> seeds;
  for (std::uint8_t rounds = 0; rounds < 6; ++rounds) {
    for (const Forgery& forgery : join_forgeries()) {
      seeds.push_back(
          {.events = {Delivery{rounds}, forgery, Delivery{12}, Request(), Delivery{2}}});
    }
  }
  for (const bool is_staged : {false, true}) {
    const commit::Course course{.mode = is_staged ? Mode::staged : Mode::in_place,
                                .has_servers = !is_staged};
    std::uint8_t rounds = 1;
    for (std::optional phase = Phase::prepare; phase; phase = course.after(*phase)) {
      for (const Forgery& forgery : commit_forgeries(*phase)) {
        seeds.push_back({is_staged,
                         seeds.size() % 3 != 0,
                         course.has_servers,
                         {Delivery{12}, Request(), Delivery{rounds}, forgery, Delivery(), Wait{1},
                          Request(), Delivery{2}}});
      }
      rounds += *phase == Phase::pause_servers ? 0 : 2;  // that phase needs no other rank
    }
  }
  return target_of<Script, run>(seeds);
}

}  // namespace weightcast::fuzz
