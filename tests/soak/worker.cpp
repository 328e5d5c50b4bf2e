// Usage: soak_worker FOLDER [NUMBER]
//
// A trainer rank, an engine's rank or a store, on the public API alone. Under mpirun its number is
// its rank. job.py sends it settings and then orders through FOLDER/orders.NUMBER, until it closes:
//   update VERSION       a trainer rank sends that version
//   release              a trainer rank frees its buffers, so that the next update reconnects
//   probe                an engine's rank notes what its gate gives
//   trap POINT ACTION    sets the Trap
//   go                   lets go of it, or of a rank that the setting `hold` keeps from joining
#include <cxxabi.h>
#include <mpi.h>

#include <array>
#include <fstream>
#include <iostream>

#include "soak/generator.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/mpi.hpp"
#include "weightcast/store.hpp"

namespace weightcast::soak {
namespace {

constexpr std::chrono::minutes kJoinTimeout{1};

class TrappedLayout final : public Layout {
 public:
  TrappedLayout(Trap& trap, std::string point) : trap_(&trap), point_(std::move(point)) {}

  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    parameter.runtime[0].copy_(canonical[0]);
    trap_->pass(point_);
  }

 private:
  Trap* trap_;
  std::string point_;
};

std::string class_of(const Error& error) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(typeid(error).name(), nullptr, nullptr, nullptr), std::free);
  return name.get();
}

class Worker {
 public:
  Worker(const std::filesystem::path& folder, int number)
      : journal_(folder, number),
        orders_(folder / ("orders." + std::to_string(number))),
        settings_(next_order().value_or("")) {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    journal_.note("born", getpid(), host.data());
  }

  void run() {
    if (settings_.has("hosts_store")) {
      hosted_ = host_store(settings_.text("address"));
      journal_.note("port", hosted_.port);
    }
    try {
      if (settings_.has("rank")) {
        settings_.has("engine") ? generate() : train();
      }
    } catch (const Error& error) {
      note("refused", error);
    }
    obey([](const auto& /*order*/, const auto& /*argument*/) {});
  }

 private:
  std::optional<std::string> next_order() {
    std::string line;
    return std::getline(orders_, line) ? std::optional(line) : std::nullopt;
  }

  /// `own_order` gets the orders that only one role has.
  void obey(
      const std::function<void(const std::string& order, const std::string& argument)>& own_order) {
    while (const auto line = next_order()) {
      std::string order;
      std::string argument;
      std::string action;
      std::istringstream(*line) >> order >> argument >> action;
      if (order == "trap") {
        trap_.set(argument, action);
        journal_.note("armed");
      } else if (order == "go") {
        trap_.let_go();
      } else {
        own_order(order, argument);
      }
    }
    trap_.let_go();
  }

  /// Notes how far the rank has come in joining, and waits for an order if it is to be held there.
  void reach(const std::string& point) {
    journal_.note("reached", point);
    if (settings_.has("hold") && settings_.text("hold") == point) {
      next_order();
    }
  }

  [[nodiscard]] World join(const auto& seat) {
    const World world = take_seat(seat);
    journal_.note("seated", world.rank());
    reach("load");
    return world;
  }

  [[nodiscard]] World take_seat(const auto& seat) {
    if (!settings_.has("address")) {
      return mpi_world(MPI_COMM_WORLD);
    }
    const StoreOptions options{.address = settings_.text("address"),
                               .elastic = settings_.has("elastic"),
                               .join_timeout = kJoinTimeout};
    const Store store =
        hosted_.store ? hosted_.store
                      : connect_store(settings_.text("store"), settings_.number("port"), options);
    reach("seat");
    if constexpr (std::is_same_v<decltype(seat), const TrainerSeat&>) {
      return join_trainer(store, seat, options);
    } else {
      return join_engine(store, seat, options);
    }
  }

  [[nodiscard]] Options options() const {
    // Each trainer rank has a bucket for each tensor, and is never more than two ahead.
    return {
        .mode = settings_.text("mode") == "staged" ? Mode::staged : Mode::in_place,
        .schedule = settings_.text("schedule") == "relay" ? Schedule::relay : Schedule::broadcast,
        .share_rings = settings_.has("share_rings"),
        .bucket_bytes = kWords * size_of(DType::int32) / settings_.number("trainers"),
        .ring_slots = 2,
        .timeout = Seconds(settings_.number("timeout")),
        .join_timeout = kJoinTimeout,
        .min_engines = settings_.has("min_engines") ? std::optional(settings_.number("min_engines"))
                                                    : std::nullopt};
  }

  void note(const World& world, const Report& report) const {
    std::ostringstream joined;
    std::ostringstream dropped;
    std::string reasons;
    for (const int engine : report.joined) {
      joined << engine << ' ';
    }
    for (const DroppedEngine& engine : report.dropped) {
      dropped << engine.engine.value_or(-1) << ' ';
      reasons += engine.reason;
    }
    journal_.note("committed", report.version, world.rank(), joined.str(), dropped.str(), reasons);
  }

  void note(const char* kind, const Error& error) const {
    const auto* blame = dynamic_cast<const RankError*>(&error);
    journal_.note(kind, class_of(error), blame != nullptr ? blame->rank() : -1, error.what());
  }

  void train() {
    const TrainerSeat seat{settings_.number("rank"), settings_.number("size"),
                           settings_.number("engines")};
    const Weights weights(seat.rank, seat.size);
    const World world = join(seat);
    Broadcaster trainer(world,
                        Trainer{.shards = weights.shards(),
                                .source_ready = [&](Version) { trap_.pass("prepare"); }},
                        options());
    journal_.note("ready");

    std::jthread updating;
    obey([&](const std::string& order, const std::string& argument) {
      updating = {};
      if (order == "release") {
        trainer.release();
        return;
      }
      updating = std::jthread([&, version = std::stoll(argument)] {
        weights.fill(settings_.has("mislabels") ? version + 1 : version);
        try {
          note(world, trainer.update(version));
        } catch (const Error& error) {
          note("failed", error);
        }
      });
    });
  }

  void generate() {
    const EngineSeat seat{settings_.number("engine"), settings_.number("rank"),
                          settings_.number("size")};
    const Weights weights(seat.rank, seat.size);
    Rollout rollout{.get_parameters =
                        [&](const std::vector<TensorSpec>& /*offered*/) {
                          reach("describe");
                          return std::vector<Parameter>();
                        },
                    .engine = seat.engine,
                    .target_ready =
                        [&] {
                          journal_.note("engaged");
                          trap_.pass("prepare");
                        },
                    .pause = [&] { trap_.pass("pause"); },
                    .invalidate_caches = [&] { trap_.pass("vote"); },
                    .resume = [&](Version) { trap_.pass("resume"); }};
    for (const Shard& shard : weights.shards()) {
      rollout.parameters.push_back(Parameter::from_shards(shard.name, {shard}));
    }
    rollout.parameters[1].layout = std::make_shared<TrappedLayout>(trap_, "transfer");
    rollout.parameters.back().layout = std::make_shared<TrappedLayout>(trap_, "last-bucket");
    if (settings_.has("initial_version")) {
      rollout.initial_version = settings_.number("initial_version");
      weights.fill(*rollout.initial_version);
    }

    const World world = join(seat);
    Broadcaster engine(world, std::move(rollout), options());
    const Generator generator(engine.gate(), weights,
                              Pace(settings_.text("pace"), seat.rank, seat.size), journal_);
    const std::jthread service =
        engine.serve({.on_update = [&](const Report& report) { note(world, report); },
                      .on_error = [&](const Error& error) { note("failed", error); }});
    journal_.note("ready");
    obey([&](const auto& /*order*/, const auto& /*argument*/) { generator.probe(); });
  }

  Journal journal_;
  std::ifstream orders_;
  Settings settings_;
  Trap trap_{journal_};
  HostedStore hosted_;
};

}  // namespace
}  // namespace weightcast::soak

int main(int argc, char** argv) try {
  namespace soak = weightcast::soak;
  const std::vector<std::string> arguments(argv, argv + argc);
  const bool under_mpirun = arguments.size() == 2;
  int number = 0;
  if (under_mpirun) {
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &number);
  } else {
    number = std::stoi(arguments.at(2));
  }
  soak::Worker(arguments[1], number).run();
  if (under_mpirun) {
    MPI_Finalize();
  }
  soak::Journal(arguments[1], number).note("finished");
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
