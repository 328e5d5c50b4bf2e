// Stands in for an engine's generation: it reads all of its weights in every step.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>

#include "soak/weights.hpp"
#include "soak/wiring.hpp"
#include "weightcast/error.hpp"
#include "weightcast/gate.hpp"

namespace weightcast::soak {

/// Keeps an engine's ranks at about the same step, as its collectives would. They share a file with
/// a word for each, and unlike collectives never wait for one another.
class Pace {
 public:
  Pace(const std::filesystem::path& path, int rank, int size) : rank_(rank) {
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    void* words = mmap(nullptr, size * sizeof(Mark), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (words == MAP_FAILED) {
      throw std::runtime_error("cannot map " + path.string());
    }
    close(file);
    marks_ = {static_cast<Mark*>(words), static_cast<std::size_t>(size)};
  }

  /// Counts a step, and returns whether another rank has taken more with this version.
  [[nodiscard]] bool lags_after_step(Version version) const {
    constexpr std::int64_t kSteps = std::int64_t{1} << 32;
    const std::int64_t last = marks_[rank_];
    const std::int64_t mine = last / kSteps == version ? last + 1 : version * kSteps;
    marks_[rank_] = mine;
    return std::ranges::any_of(
        marks_, [&](std::int64_t other) { return other / kSteps == version && other > mine; });
  }

 private:
  using Mark = std::atomic<std::int64_t>;

  int rank_;
  std::span<Mark> marks_;
};

class Generator {
 public:
  Generator(Gate gate, const Weights& weights, Pace pace, const Journal& journal)
      : gate_(std::move(gate)), weights_(&weights), pace_(pace), journal_(&journal) {}

  /// Notes what a request would get now.
  void probe() const {
    try {
      if (const auto step = gate_.try_enter(kStep)) {
        read(step->version());
        journal_->note("gate", step->version());
      } else {
        journal_->note("gate", "paused");
      }
    } catch (const ClosedError&) {
      journal_->note("gate", "closed");
    }
  }

 private:
  static constexpr std::chrono::milliseconds kStep{20};

  void read(Version version) const {
    if (const int wrong = weights_->count_wrong(version); wrong > 0) {
      journal_->note("wrong", wrong, version);
    }
  }

  // It reads at both ends of a step, to catch a gate that opens early and one that shuts late.
  void run(const std::stop_token& stop) const {
    while (!stop.stop_requested()) {
      try {
        if (const auto step = gate_.try_enter(kStep)) {
          read(step->version());
          if (!pace_.lags_after_step(step->version())) {
            std::this_thread::sleep_for(kStep);
            read(step->version());
          }
        }
      } catch (const ClosedError&) {
        std::this_thread::sleep_for(kStep);
      }
    }
  }

  Gate gate_;
  const Weights* weights_;
  Pace pace_;
  const Journal* journal_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace weightcast::soak
