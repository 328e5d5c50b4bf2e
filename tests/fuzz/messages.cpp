// Control messages, fed to real members in the midst of their updates. Bytes give a Failure or a
// message, no message makes a member throw, and none keeps an attempt open past its deadline.
#include <deque>
#include <map>

#include "commit/participant.hpp"
#include "fuzz/fuzzer.hpp"

namespace weightcast::fuzz {
namespace {

using commit::Answer;
using commit::Message;
using commit::Order;
using commit::Participant;
using commit::Phase;
using commit::Request;

constexpr commit::JobId kJob = 7;
constexpr int kTrainers = 2;
constexpr int kRanks = 5;
constexpr std::chrono::seconds kTimeout{8};

/// A message from another rank, whose member never made it.
struct Forgery {
  int from = 0;
  std::uint8_t to = 0;
  std::variant<Message, Bytes> content = {};  ///< to seal, or as it travels
};
auto fields(Is<Forgery> auto& it) { return std::tie(it.from, it.to, it.content); }

/// Each member hears the real messages that were on their way, and answers its orders.
struct Exchange {
  std::uint8_t deaf = 0;  ///< a bit for each rank that loses those of other ranks
};
auto fields(Is<Exchange> auto& it) { return std::tie(it.deaf); }

struct Wait {
  std::uint8_t seconds = 0;
};
auto fields(Is<Wait> auto& it) { return std::tie(it.seconds); }

struct Obituary {
  int rank = 0;
};
auto fields(Is<Obituary> auto& it) { return std::tie(it.rank); }

using Event = std::variant<Exchange, Forgery, Request, Wait, Obituary>;

struct Script {
  bool staged = false;
  bool drops_engines = false;
  std::vector<Event> events = {};
};
auto fields(Is<Script> auto& it) { return std::tie(it.staged, it.drops_engines, it.events); }

/// Two trainer ranks, an engine of two ranks, and an engine of one.
commit::Team make_team() {
  return {.mates = {{0, {"a", true}},
                    {1, {"a", true}},
                    {2, {"b", false, 2, 0}},
                    {3, {"b", false, 2, 0}},
                    {4, {"c", false, 4, 1}}}};
}

class Job {
 public:
  explicit Job(const Script& script) {
    const commit::Rules rules{kJob, 0, kTimeout, script.staged ? Mode::staged : Mode::in_place,
                              script.drops_engines ? std::optional(1) : std::nullopt};
    for (int rank = 0; rank < kRanks; ++rank) {
      members_.emplace_back(rules, make_team(), rank);
    }
  }

  void play(const Forgery& forgery) {
    const auto* message = std::get_if<Message>(&forgery.content);
    if (const int to = forgery.to % kRanks; to != forgery.from) {
      deliver(
          {forgery.from, to, message ? seal(kJob, *message) : std::get<Bytes>(forgery.content)});
    }
  }
  void play(const Exchange& exchange) {
    for (const Parcel& parcel : std::exchange(on_the_way_, {})) {
      if (parcel.from == parcel.to || (exchange.deaf >> parcel.to & 1) == 0) {
        deliver(parcel);
      }
    }
  }
  void play(const Request& request) {
    for (int rank = 0; rank < kTrainers; ++rank) {
      if (!members_[rank].engaged()) {
        members_[rank].begin(request, now_);
        follow(members_[rank]);
      }
    }
  }
  void play(const Wait& wait) {
    for (int second = 0; second < wait.seconds % 16; ++second) {
      tick();
    }
  }
  void play(const Obituary& obituary) {
    for (Participant& participant : members_) {
      if (participant.rank() != obituary.rank) {
        participant.hear_of_death(obituary.rank, now_);
        follow(participant);
      }
    }
  }

  /// With every message lost from now on, each engine that is dropped may cost a timeout.
  void require_an_end() {
    for (auto left = 4 * kTimeout.count(); std::ranges::any_of(members_, &Participant::engaged);
         --left) {
      require(left > 0);
      tick();
      play(Exchange{.deaf = 0xFF});
    }
  }

 private:
  struct Parcel {
    int from;
    int to;
    Bytes bytes;
  };

  void deliver(const Parcel& parcel) {
    Message message;
    try {
      message = commit::unseal(kJob, parcel.bytes);
    } catch (const Failure&) {
      return;
    }
    require(seal(kJob, message) == parcel.bytes);
    members_[parcel.to].hear(parcel.from, message, now_);
    follow(members_[parcel.to]);
  }

  void tick() {
    now_ += std::chrono::seconds(1);
    for (Participant& participant : members_) {
      participant.tick(now_);
      follow(participant);
    }
  }

  /// Answers yes to every order, and posts the outbox.
  void follow(Participant& participant) {
    while (const auto instruction = participant.next_instruction()) {
      if (const auto* order = std::get_if<Order>(&*instruction)) {
        participant.answer({.stamp = order->stamp, .phase = order->phase, .disconnected = true});
      }
    }
    for (const commit::Letter& letter : participant.take_outbox()) {
      require(letter.to >= 0 && letter.to < kRanks);
      on_the_way_.push_back({participant.rank(), letter.to, seal(kJob, letter.message)});
    }
  }

  std::deque<Participant> members_;
  std::vector<Parcel> on_the_way_;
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

/// One of each message, as it might come in that phase of the first update.
std::vector<Forgery> forgeries(Phase phase) {
  const commit::Stamp stamp{.attempt = 1};
  const commit::Fault fault{commit::Fault::Kind::transport, 4, "cut"};
  const Answer answer{.stamp = stamp, .phase = phase, .spans = {{"w"}}, .checksums = {{1, 0}}};
  return {{0, 2, Order{.stamp = stamp, .phase = phase, .charter = commit::Charter{make_team()}}},
          {4, 0, answer},
          {4, 0, Answer{.stamp = stamp, .phase = phase, .fault = fault}},
          {0, 3, commit::Outcome{.stamp = stamp, .reached = phase, .fault = fault}},
          {2, 0, commit::Heartbeat{.stamp = stamp, .wire_fault = fault}},
          {0, 2, commit::LeaderHeartbeat{stamp, true}},
          {3, 0, commit::AbortRequest{1, fault}},
          {0, 4, commit::Evict{fault}},
          {4, 0, commit::Leave{true}},
          {4, 0, seal(kJob, answer)}};
}

}  // namespace

Target make_target() {
  std::vector<Script> seeds;
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    Script script{.staged = mode == Mode::staged, .events = {Request()}};
    for (const Phase phase : commit::course_of(mode)) {
      for (const Forgery& forgery : forgeries(phase)) {
        Script& seed = seeds.emplace_back(script);
        seed.drops_engines = seeds.size() % 3 != 0;
        seed.events.insert(seed.events.end(), {Exchange(), forgery, Exchange(), Wait{1}, Request(),
                                               Exchange(), Exchange()});
      }
      script.events.insert(script.events.end(), 2, Exchange());
    }
  }
  return target_of<Script, run>(seeds);
}

}  // namespace weightcast::fuzz
