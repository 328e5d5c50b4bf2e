// What the command line asks for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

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
struct Request {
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
  double link = 400e9 / 8;  ///< bytes a second, each way
};

/// Where a rank stands: in the trainer, or in an engine.
struct Seat {
  std::optional<int> engine;
  int rank = 0;

  Seat(const Request& request, int world_rank) : rank(world_rank) {
    if (const int past = world_rank - request.trainer.ranks(); past >= 0) {
      engine = past / request.rollout.ranks_per_engine();
      rank = past % request.rollout.ranks_per_engine();
    }
  }
};

struct Arguments {
  Request request;
  /// Not thrown yet, because the ranks of a job have to meet before one of them reports it.
  std::optional<std::string> error;

  /// Throws `error`, if there is one.
  void check() const;
};

[[nodiscard]] Arguments parse_arguments(int argc, const char* const* argv);

/// A flag and what it means, in one spelling.
struct Setting {
  std::string flag;
  std::string value;
};

/// What every rank of a job must be given alike. Models are compared by their contents instead.
[[nodiscard]] std::vector<Setting> settings(const Request& request);

[[nodiscard]] std::string name_of(Mode mode);
[[nodiscard]] std::string name_of(Schedule schedule);
[[nodiscard]] std::string name_of(Transport transport);

}  // namespace weightcast::cli
