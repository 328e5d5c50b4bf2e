// What the command line asks for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "weightcast/forecast.hpp"
#include "weightcast/model.hpp"
#include "weightcast/options.hpp"

namespace weightcast::cli {

enum class Command : std::uint8_t {
  none,  ///< `--help` or `--version`, already answered
  sync,
  plan,
  doctor,
};

/// Each field is the flag of that name. A flag of `sync` also belongs in `settings`.
struct Flags {
  Command command = Command::none;
  std::vector<std::filesystem::path> models;
  std::string family;
  TrainerSizes trainer;
  RolloutSizes rollout;
  std::string layout = "plain";  ///< sorted, since the order means nothing
  Options options;
  bool json = false;

  // sync
  std::int64_t steps = 0;
  bool random = false;
  std::int64_t seed = 0;
  bool check = false;
  std::optional<std::filesystem::path> dump;

  // plan
  int ranks_per_node = 8;
  Network network;
};

/// The engine that a rank belongs to, if it is not in the trainer, and its rank there.
struct Placement {
  std::optional<int> engine;
  int rank = 0;

  Placement(const Flags& flags, int world_rank) : rank(world_rank) {
    if (const int past = world_rank - flags.trainer.ranks(); past >= 0) {
      engine = past / flags.rollout.ranks_per_engine();
      rank = past % flags.rollout.ranks_per_engine();
    }
  }
};

struct Arguments {
  Flags flags;
  /// Why the command line is wrong. It is not thrown yet, because the ranks of a job must start MPI
  /// so that only one of them reports it.
  std::optional<std::string> error;

  /// Throws `error`, if there is one.
  void check() const;
};

[[nodiscard]] Arguments parse_arguments(int argc, const char* const* argv);

/// A flag, and its value in a canonical spelling.
struct Setting {
  std::string flag;
  std::string value;
};

/// What every rank of a job must be given alike. Models are compared by their contents instead.
[[nodiscard]] std::vector<Setting> settings(const Flags& flags);

}  // namespace weightcast::cli
