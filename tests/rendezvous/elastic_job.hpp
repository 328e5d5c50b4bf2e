// The trainer and the engines of an elastic job, with threads as ranks.
#pragma once

#include <ATen/ops/arange.h>

#include <algorithm>
#include <array>
#include <functional>
#include <mutex>
#include <thread>

#include "base/text.hpp"
#include "rendezvous/ranks.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {

inline constexpr std::int64_t kRows = 12;
inline constexpr std::int64_t kColumns = 48;
inline constexpr std::array kNames = {"first", "second", "third"};

inline at::Tensor truth(std::size_t tensor, Version version) {
  const auto base = static_cast<double>(version * 10'000) + static_cast<double>(tensor * 1000);
  return at::arange(base, base + (kRows * kColumns), at::kFloat).view({kRows, kColumns});
}

/// One of `size` equal parts of each tensor, cut along `dim`.
class Part {
 public:
  Part(int dim, int rank, int size) : dim_(dim), rank_(rank), size_(size) {
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      Shard& shard = shards.emplace_back(Shard::whole(kNames.at(i), expected(i, -1).clone()));
      shard.shape = {kRows, kColumns};
      shard.offset[dim] = shard.view.size(dim) * rank;
    }
  }

  void fill(Version version) {
    for (std::size_t i = 0; i < shards.size(); ++i) {
      shards[i].view.copy_(expected(i, version));
    }
  }

  [[nodiscard]] bool holds(Version version) const {
    for (std::size_t i = 0; i < shards.size(); ++i) {
      if (!shards[i].view.equal(expected(i, version))) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] std::vector<Parameter> parameters() const {
    std::vector<Parameter> parameters;
    parameters.reserve(shards.size());
    for (const Shard& shard : shards) {
      parameters.push_back(Parameter::from_shards(shard.name, {shard}));
    }
    return parameters;
  }

  std::vector<Shard> shards;

 private:
  [[nodiscard]] at::Tensor expected(std::size_t tensor, Version version) const {
    return truth(tensor, version).chunk(size_, dim_)[rank_];
  }

  int dim_;
  int rank_;
  int size_;
};

/// Runs `work(rank)` on that many threads, and returns what each returned.
auto on_ranks(int size, const auto& work) {
  std::vector<std::future<decltype(work(0))>> started;
  started.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    started.push_back(std::async(std::launch::async, work, rank));
  }
  std::vector<decltype(work(0))> results;
  results.reserve(size);
  for (auto& result : started) {
    results.push_back(result.get());
  }
  return results;
}

class Trainers {
 public:
  Trainers(const Store& store, int size, int engines, const Options& options)
      : ranks_(on_ranks(size, [&](int rank) {
          const Part part(0, rank, size);
          const World world(join(store, trainer(rank, size, engines), elastic()));
          return Rank{part, Broadcaster(world, Trainer{.shards = part.shards}, options)};
        })) {}

  Report update(Version version) {
    return each([&](Rank& rank) {
      rank.part.fill(version);
      return rank.broadcaster.update(version);
    });
  }
  /// Sends one tensor again, unchanged.
  Report update_partly(Version version) {
    return each([&](Rank& rank) { return rank.broadcaster.update(version, {kNames[0]}); });
  }
  void call(void (Broadcaster::*method)()) {
    each([&](Rank& rank) { return (rank.broadcaster.*method)(), Report(); });
  }

 private:
  struct Rank {
    Part part;
    Broadcaster broadcaster;
  };

  Report each(const std::function<Report(Rank&)>& work) {
    return on_ranks(static_cast<int>(ranks_.size()), [&](int rank) { return work(ranks_[rank]); })
        .front();
  }

  std::vector<Rank> ranks_;
};

struct EngineSpec {
  int number = 0;
  int size = 1;
  std::function<void(Rollout&, Options&)> adjust = [](Rollout&, Options&) {};
  bool serves = true;
};

class Engine {
 public:
  struct Rank {
    Part part;
    control::Address address;  ///< of its transport
    Broadcaster broadcaster;
    std::jthread service = {};
  };

  Engine(const Store& store, const EngineSpec& spec, const Options& common)
      : ranks(on_ranks(spec.size, [&](int rank) {
          const Part part(1, rank, spec.size);
          Rollout rollout{.parameters = part.parameters()};
          Options options = common;
          spec.adjust(rollout, options);
          const Joined world = join(store, engine(spec.number, rank, spec.size));
          return Rank{part, world->self().address, Broadcaster(World(world), rollout, options)};
        })) {
    for (Rank& rank : ranks) {
      if (spec.serves) {
        rank.service = rank.broadcaster.serve({.on_error = [errors = errors_](const Error& error) {
          const std::scoped_lock lock(errors->mutex);
          const bool is_dropped = dynamic_cast<const DroppedError*>(&error) != nullptr;
          errors->text += text(is_dropped ? "DroppedError: " : "", error.what());
        }});
      }
    }
  }

  /// Whether every gate is open at that version, with the bytes of `content` behind it.
  [[nodiscard]] bool serves(Version version, std::optional<Version> content = {}) const {
    return std::ranges::all_of(ranks, [&](const Rank& rank) {
      const std::optional<Gate::Step> step = rank.broadcaster.gate().try_enter();
      return step && step->version() == version && rank.part.holds(content.value_or(version));
    });
  }

  [[nodiscard]] bool is_closed() const {
    return std::ranges::none_of(
        ranks, [](const Rank& rank) { return rank.broadcaster.gate().try_enter().has_value(); });
  }

  void expect_closed() {
    for (Rank& rank : ranks) {
      if (rank.service.joinable()) {
        rank.service.join();
      }
      EXPECT_THROW(std::ignore = rank.broadcaster.gate().try_enter(), ClosedError);
    }
  }

  void leave() {
    for (Rank& rank : ranks) {
      rank.service = {};
      rank.broadcaster.leave();
    }
  }

  [[nodiscard]] std::string errors() const {
    const std::scoped_lock lock(errors_->mutex);
    return errors_->text;
  }

  std::vector<Rank> ranks;

 private:
  struct Errors {
    std::mutex mutex;
    std::string text;
  };
  std::shared_ptr<Errors> errors_ = std::make_shared<Errors>();
};

class RunningJob : public testing::Test {
 protected:
  /// Starts the trainer and engine 0, and brings them to version 1.
  void start_job(int trainer_size = 1) {
    auto joining = std::async(std::launch::async, [&] { return arrive({.size = 2}); });
    trainers_.emplace(store_, trainer_size, 1, options_);
    first_engine_.emplace(joining.get());
    update(1);
  }

  Engine arrive(const EngineSpec& spec) { return {store_, spec, options_}; }

  /// Engine 0 must get every update, whatever becomes of the others.
  Report update(Version version) {
    Report report = trainers_->update(version);
    EXPECT_TRUE(first_engine_->serves(version));
    return report;
  }

  Options options_{.share_rings = false, .bucket_bytes = 1024, .timeout = 20s, .join_timeout = 20s};
  Store store_ = host_store().store;
  std::optional<Trainers> trainers_;
  std::optional<Engine> first_engine_;
};

}  // namespace weightcast::test
